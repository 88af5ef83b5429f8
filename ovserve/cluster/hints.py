"""Describes requests, and the contents of caches, in the terms that routers compare."""

from ovserve.cluster.affinity import Hint, PrefixHash, prefix_hashes, resumable_lengths
from ovserve.common.events import Image, Prompt
from ovserve.engine.cache.prefix_cache import Entry
from ovserve.engine.sequence import image_keys, prompt_keys


def prompt_hint(prompt: Prompt, salt: str) -> Hint:
    return Hint(prompt_keys(prompt.tokens, prompt.images), salt, prompt.boundaries)


def image_hint(image: Image) -> Hint:
    return Hint(image_keys(image.digest, image.end - image.start), "", (image.end - image.start,))


def entry_hashes(entry: Entry) -> set[PrefixHash]:
    return prefix_hashes(entry.keys, entry.salt, resumable_lengths(len(entry.keys), any_prefix=entry.serves_any_prefix))


def image_hashes(digest: bytes, tokens: int) -> set[PrefixHash]:
    return prefix_hashes(image_keys(digest, tokens), "", [tokens])
