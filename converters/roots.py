"""Where a checkpoint keeps each part of its model. Trainers and wrappers leave all sorts of prefixes."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ovserve.errors import ModelError
from ovserve.graphs.extras import MTP, VISION

logger = logging.getLogger(__name__)
# Buffers that follow from the config, and scales for engines that quantise activations
_NEEDLESS = re.compile(r".*\b(inv_freq|(cos|sin)_cached|masked_bias|position_ids|_extra_state|(input|k|v|kv)_scale)")


@dataclass(frozen=True)
class Roots:
    """The prefixes of the layers, the tower and the MTP head, and the keys of the tensors that lie outside them."""

    text: str
    vision: str | None
    mtp: str | None
    embeddings: str
    norm: str
    head: str | None


def find_roots(keys: Collection[str], markers: Mapping[str, tuple[str, ...]], source: str) -> Roots:
    """`markers` are the family's `root_markers`."""

    def prefixes(suffix: str) -> list[str]:
        return sorted(key.removesuffix(suffix) for key in keys if f".{key}".endswith(f".{suffix}"))

    def only(found: list[str], part: str) -> str | None:
        if len(found) > 1:
            raise ModelError(f"{source} has a {part} under both '{found[0]}' and '{found[1]}'; save one model alone.")
        return next(iter(found), None)

    def own(suffix: str) -> list[str]:
        return [root for root in prefixes(suffix) if not (mtp and root.startswith(mtp)) and "mtp." not in root]

    def marked(part: str) -> list[str]:
        return next(filter(None, map(prefixes, markers.get(part, ()))), [])

    mtp = only(marked(MTP), "draft head")
    tables = own("embed_tokens.weight")
    text = only(own("layers.0.input_layernorm.weight"), "decoder")
    text = next(iter(tables), "model.") if text is None else text
    outer = next(iter(tables), text) if text not in tables else text
    head = only(own("lm_head.weight"), "head")
    return Roots(
        text=text,
        vision=only(marked(VISION), "vision tower"),
        mtp=mtp,
        embeddings=f"{outer}embed_tokens.weight",
        norm=f"{text if f'{text}norm.weight' in keys else outer}norm.weight",
        head=None if head is None else f"{head}lm_head.weight",
    )


def account_for(unused: Collection[str], blocks: tuple[str, ...], source: str) -> None:
    """A tensor of a head, or of one of the `blocks` that we run, would change its answers. Any other is only named."""
    unused = sorted(key for key in unused if not _NEEDLESS.fullmatch(key))
    if adapters := [key for key in unused if ".lora_" in key]:
        raise ModelError(
            f"{source} holds a PEFT adapter that isn't merged ({_some(adapters)}); merge it with merge_and_unload(), "
            "save the model, and pull that folder."
        )
    if inside := [key for key in unused if key.startswith(blocks) or ("lm_head." in key and "mtp." not in key)]:
        raise ModelError(
            f"{source} has tensors that its config.json has no place for ({_some(inside)}), and it would answer "
            "wrongly without them; correct the config, or use --engine genai."
        )
    if unused:
        logger.warning("config.json of %s describes no use for %s, so that is left out.", source, _some(unused))


def _some(keys: list[str]) -> str:
    """One from each of the first few parts, so that a large part hides no other."""
    firsts = {re.split(r"\.(?:\d+|[^.]*$)", key)[0]: key for key in reversed(keys)}
    shown = sorted(firsts.values())[:6]
    return ", ".join(shown) + (f" and {len(keys) - len(shown)} more" if len(keys) > len(shown) else "")
