"""The little that we need of a tokenizer, for bytes and for transformers."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np

from lightning_sampling.errors import SamplingError, cause
from lightning_sampling.lm.chat import Conversation, assistant_text
from lightning_sampling.lm.sample import Span
from lightning_sampling.sources.fingerprint import fingerprint
from lightning_sampling.sources.functions import build

Ids = Sequence[int]


class Tokenizer(Protocol):
    @property
    def identity(self) -> str: ...

    @property
    def eos_id(self) -> int: ...

    @property
    def pad_id(self) -> int: ...

    def encode(self, texts: list[str], *, opens: bool) -> list[list[int]]:
        """Without an EOS. A text that `opens` a document gets the tokenizer's BOS, if any."""

    def encode_chats(self, chats: list[Conversation]) -> list[tuple[list[int], list[Span]]]:
        """The tokens of each conversation, and a span for each trained turn."""

    def decode(self, ids: Ids) -> str: ...


class ByteTokenizer:
    """UTF-8 bytes are the tokens 0 to 255, and 256 ends a document or a turn."""

    identity = "bytes"
    eos_id = pad_id = 256

    def encode(self, texts: list[str], *, opens: bool) -> list[list[int]]:
        return [list(text.encode(errors="surrogatepass")) for text in texts]

    def encode_chats(self, chats: list[Conversation]) -> list[tuple[list[int], list[Span]]]:
        results = []
        for chat in chats:
            ids, spans, trained = [], [], set(chat.trained_turns())
            for number, turn in enumerate(chat.turns):
                if not isinstance(turn["content"], str) or "tool_calls" in turn:
                    raise SamplingError("the bytes tokenizer takes only turns of plain text.")
                role, content = self.encode([f"{turn['role']}: ", turn["content"]], opens=False)
                ids += [*role, *content, self.eos_id]
                spans += [(len(ids) - len(content) - 1, len(ids))] if number in trained else []
            results.append((ids, spans))
        return results

    def decode(self, ids: Ids) -> str:
        pieces = (bytes([token]) if token < self.eos_id else b"<eos>" for token in ids)
        return b"".join(pieces).decode(errors="replace")


class TransformersTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def identity(self) -> str:
        return fingerprint(self._tokenizer)

    @property
    def eos_id(self) -> int:
        if self._tokenizer.eos_token_id is None:
            raise SamplingError("lm.tokenizer has no EOS to end a document. Set its eos_token.")
        return int(self._tokenizer.eos_token_id)

    @property
    def pad_id(self) -> int:
        known = self._tokenizer.pad_token_id, self._tokenizer.eos_token_id, 0
        return int(next(own for own in known if own is not None))

    @cached_property
    def _opening(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text."""
        bare, full = (self._call(["a"], special)["input_ids"][0] for special in (False, True))
        return list(full[: full.index(bare[0])]) if bare and bare[0] in full else []

    def encode(self, texts: list[str], *, opens: bool) -> list[list[int]]:
        encoded = self._call(texts, False)["input_ids"] if texts else []
        opening = self._opening if opens else []
        return [ids if ids[: len(opening)] == opening else opening + ids for ids in encoded]

    def encode_chats(self, chats: list[Conversation]) -> list[tuple[list[int], list[Span]]]:
        if not chats:
            return []
        if not getattr(self._tokenizer, "chat_template", None):
            raise SamplingError(
                "lm.tokenizer has no chat template for messages. Use an instruct model's "
                "tokenizer, or pass a tokenizer object whose chat_template is set."
            )
        rendered = [assistant_text(chat, self._tokenizer) for chat in chats]
        if not getattr(self._tokenizer, "is_fast", False):
            return [self._encode_in_pieces(text, spans) for text, spans in rendered]
        encoded = self._call([text for text, _ in rendered], False, return_offsets_mapping=True)
        results = []
        for ids, offsets, (_, spans) in zip(
            encoded["input_ids"], encoded["offset_mapping"], rendered, strict=True
        ):
            starts, ends = np.array(offsets).reshape(-1, 2).T
            # Any token that overlaps a turn belongs to it.
            own = [
                (ends.searchsorted(a, "right"), starts.searchsorted(b, "left")) for a, b in spans
            ]
            results.append((ids, [(int(begin), int(end)) for begin, end in own]))
        return results

    def decode(self, ids: Ids) -> str:
        return str(self._tokenizer.decode(list(ids)))

    def _call(self, texts: list[str], special: bool, **options: bool) -> Any:
        return self._tokenizer(
            texts, add_special_tokens=special, return_attention_mask=False, verbose=False, **options
        )

    def _encode_in_pieces(self, text: str, spans: list[Span]) -> tuple[list[int], list[Span]]:
        """For a tokenizer that cannot say where its tokens are in the text."""
        cuts = [0, *(edge for span in spans for edge in span), len(text)]
        pieces = self.encode([text[a:b] for a, b in pairwise(cuts)], opens=False)
        edges = list(accumulate(map(len, pieces)))
        return [t for own in pieces for t in own], list(zip(edges[::2], edges[1::2], strict=False))


def open_tokenizer(value: Any) -> Tokenizer | None:
    if value is None:
        return None
    if not isinstance(value, str):
        tokenizer = build(value, "lm.tokenizer")
        if not hasattr(tokenizer, "eos_token_id"):
            raise SamplingError(
                f"lm.tokenizer: a {type(tokenizer).__name__} is not a transformers tokenizer. "
                "Give one, or tokenize in a source's map and give rows of input_ids."
            )
        return TransformersTokenizer(tokenizer)
    if value == "bytes":
        return ByteTokenizer()
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise SamplingError(
            f"lm.tokenizer: {value!r} needs transformers. Run `pip install transformers`, install "
            "this package with its [transformers] extra, or use tokenizer: bytes."
        ) from error
    try:
        return TransformersTokenizer(AutoTokenizer.from_pretrained(value))
    except Exception as error:
        raise SamplingError(
            f"lm.tokenizer: {value!r} cannot be loaded ({cause(error)}). Give a Hub name or a "
            "folder that holds a tokenizer."
        ) from error
