"""Prompts that share no prefix, so that no server's cache can help."""

import random

# Each is one token, with its leading space, in the common vocabularies.
_WORDS = """
about after again air all animal answer area back base best bird black blue boat body book box boy build call car
carry cause change check children city class close cold color country course cover cross cut dark day deep dog door
draw dream early earth east end eye face fact fall family farm fast father feel field figure fire fish food foot form
free friend front game garden girl gold good great green ground group grow half hand hard head heat help high hill
home horse hot hour house idea island king land large late learn leave letter life light line list live long look
love machine main man map mark mind minute money moon morning mother mountain move music name near new next night
north note number ocean office old open order page paper part people picture piece place plan plant play point power
question quick rain read real red rest river road rock room round rule run school sea second ship short show side
simple sleep slow small snow song sound south space stand star start state step stone story street strong study sun
table talk test thing think time top town travel tree turn voice walk watch water week west wheel white wind window
winter wood word work world write year young
""".split()  # noqa: SIM905


def unique_prompt(words: int) -> str:
    return " ".join(random.choices(_WORDS, k=words))
