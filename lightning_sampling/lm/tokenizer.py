"""The little that we need of a tokenizer, for bytes and for transformers."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from inspect import getattr_static
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.errors import SamplingError, cause
from lightning_sampling.lm.chat.answers import ChatRenderer
from lightning_sampling.lm.chat.template import read_template
from lightning_sampling.lm.chat.turns import Conversation
from lightning_sampling.lm.completion import joined, joins_as_it_is
from lightning_sampling.lm.forms import Completion
from lightning_sampling.lm.notes import Note
from lightning_sampling.lm.sample import Span
from lightning_sampling.sources.functions import build
from lightning_sampling.storage.fingerprint import fingerprint

Ids = Sequence[int]

_CALL_STEPS = (
    "__call__", "_switch_to_input_mode", "_call_one", "batch_encode_plus", "_batch_encode_plus",
    "_encode_plus", "_convert_encoding",
)  # fmt: skip
"""The methods that a call goes through, in some version of transformers."""


class Encoded(NamedTuple):
    ids: list[int]
    spans: list[Span]
    """What is trained on."""
    notes: frozenset[Note] = frozenset()


class Tokenizer(Protocol):
    @property
    def identity(self) -> str: ...

    @property
    def pad_id(self) -> int: ...

    @property
    def vocabulary(self) -> int:
        """How many ids it has."""

    def encode_completions(self, texts: list[Completion]) -> list[Encoded]:
        """Each with the tokenizer's BOS, if it has one, and one EOS."""

    def encode_chats(self, chats: list[Conversation]) -> list[Encoded]: ...

    def decode(self, ids: Ids) -> str: ...


class ByteTokenizer:
    """UTF-8 bytes are the tokens 0 to 255, and 256 ends a document or a turn."""

    identity = "bytes"
    eos_id = pad_id = 256
    vocabulary = 257

    def encode_completions(self, texts: list[Completion]) -> list[Encoded]:
        results = []
        for text in texts:
            prompt = self._bytes(text.prompt)
            ids = [*prompt, *self._bytes(text.answer), self.eos_id]
            results.append(Encoded(ids, [(len(prompt), len(ids))]))
        return results

    def encode_chats(self, chats: list[Conversation]) -> list[Encoded]:
        results = []
        for chat in chats:
            ids, spans = list[int](), []
            notes = {Note.DROPPED_SCHEMAS} if chat.tools else set()
            for turn in chat.turns:
                if turn.calls:
                    raise SamplingError(
                        f"{turn.name} has tool_calls, and the bytes tokenizer takes only turns of "
                        "plain text. Use a tokenizer with a chat template."
                    )
                notes |= {Note.DROPPED_REASONING} if turn.reasoning else set()
                ids += self._bytes(f"{turn.role}: ")
                begin = len(ids)
                ids += [*self._bytes(turn.text), self.eos_id]
                if turn.role == "assistant" and turn.text and turn.is_trained:
                    spans.append((begin, len(ids)))
            results.append(Encoded(ids, spans, frozenset(notes)))
        return results

    def decode(self, ids: Ids) -> str:
        pieces = (bytes([token]) if token < self.eos_id else b"<eos>" for token in ids)
        return b"".join(pieces).decode(errors="replace")

    def _bytes(self, text: str) -> bytes:
        return text.encode(errors="surrogatepass")


class TransformersTokenizer:
    def __init__(self, tokenizer: Any, lm: LanguageModelConfig) -> None:
        self._tokenizer = tokenizer
        source = None if lm.chat_template is None else read_template(lm.chat_template)
        self._chat_options = source, lm.template_args, lm.stop_token
        self.renderer = ChatRenderer(tokenizer, *self._chat_options)
        self.renderer.check_options()

    @cached_property
    def identity(self) -> str:
        return fingerprint(self._tokenizer, *self._chat_options)

    @cached_property
    def vocabulary(self) -> int:
        return int(max(self._tokenizer.get_vocab().values())) + 1

    @property
    def eos_id(self) -> int:
        if self._tokenizer.eos_token_id is None:
            raise SamplingError("lm.tokenizer has no EOS to end a document. Set its eos_token.")
        return int(self._tokenizer.eos_token_id)

    @property
    def pad_id(self) -> int:
        known = self._tokenizer.pad_token_id, self._tokenizer.eos_token_id, 0
        return int(next(token for token in known if token is not None))

    @cached_property
    def _opening(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text."""
        bare, full = (self._call(["a"], special)["input_ids"][0] for special in (False, True))
        return list(full[: full.index(bare[0])]) if bare and bare[0] in full else []

    @cached_property
    def _joins_as_it_is(self) -> bool:
        return joins_as_it_is(self._encode_one, self.decode)

    def encode_completions(self, texts: list[Completion]) -> list[Encoded]:
        # Plain texts all have the empty prompt, and the answers of a pair share theirs.
        distinct = list(dict.fromkeys(text.prompt for text in texts))
        prompts = dict(zip(distinct, self.encode(distinct), strict=True))
        answers = self.encode([text.answer for text in texts])
        eos, eos_token, results = self.eos_id, self._tokenizer.eos_token, []
        for text, answer in zip(texts, answers, strict=True):
            prompt = prompts[text.prompt]
            ids, begin = prompt + answer, len(prompt)
            if text.prompt and not self._joins_as_it_is:
                ids, begin = joined(*text, self._encode_one, self.decode)
            if ids[: len(self._opening)] != self._opening:
                ids, begin = self._opening + ids, begin + len(self._opening)
            # A chat that was rendered beforehand has a line end after its EOS.
            if answer[-1:] != [eos] and not text.answer.rstrip().endswith(eos_token):
                ids.append(eos)
            results.append(Encoded(ids, [(begin if text.prompt else 0, len(ids))]))
        return results

    def encode_chats(self, chats: list[Conversation]) -> list[Encoded]:
        rendered = list(map(self.renderer, chats))
        if not getattr(self._tokenizer, "is_fast", False):
            return [
                Encoded(*self._encode_in_pieces(text, spans), frozenset(notes))
                for text, spans, notes in rendered
            ]
        encoded = self._call([chat.text for chat in rendered], False)
        results = zip(encoded["input_ids"], encoded.encodings, rendered, strict=True)
        return [
            Encoded(ids, _in_tokens(chat.spans, encoding), frozenset(chat.notes))
            for ids, encoding, chat in results
        ]

    def decode(self, ids: Ids) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def encode(self, texts: list[str]) -> list[list[int]]:
        """With no special token added."""
        if not self._call_adds_nothing():
            return list(self._call(texts, False)["input_ids"])
        # This works out no offsets and no token's text.
        backend = self._tokenizer.backend_tokenizer
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _call_adds_nothing(self) -> bool:
        """Whether it would hand the texts to the backend as they are, and as that is set."""
        if not self._has_usual_call:
            return False
        backend = self._tokenizer.backend_tokenizer
        settings = backend.truncation, backend.padding, backend.encode_special_tokens
        return settings == (None, None, self._tokenizer.split_special_tokens)

    @cached_property
    def _has_usual_call(self) -> bool:
        if not getattr(self._tokenizer, "is_fast", False):
            return False
        from transformers import PreTrainedTokenizerFast

        return isinstance(self._tokenizer, PreTrainedTokenizerFast) and all(
            getattr_static(self._tokenizer, step, None)
            is getattr_static(PreTrainedTokenizerFast, step, None)
            for step in _CALL_STEPS
        )

    def _encode_one(self, text: str) -> list[int]:
        return self.encode([text])[0]

    def _call(self, texts: list[str], special: bool) -> Any:
        return self._tokenizer(
            texts, add_special_tokens=special, return_attention_mask=False, verbose=False
        )

    def _encode_in_pieces(self, text: str, spans: list[Span]) -> tuple[list[int], list[Span]]:
        """For a tokenizer that cannot say where its tokens are in the text."""
        cuts = [0, *(edge for span in spans for edge in span), len(text)]
        pieces = self.encode([text[a:b] for a, b in pairwise(cuts)])
        edges = list(accumulate(map(len, pieces)))
        return [t for piece in pieces for t in piece], list(
            zip(edges[::2], edges[1::2], strict=False)
        )


def _in_tokens(spans: list[Span], encoding: Any) -> list[Span]:
    """Any token that overlaps a span belongs to it. Only the offsets on the way to it are read."""
    tokens, offsets = range(len(encoding)), encoding.token_to_chars
    return [
        (
            bisect_right(tokens, begin, key=lambda token: offsets(token)[1]),
            bisect_left(tokens, end, key=lambda token: offsets(token)[0]),
        )
        for begin, end in spans
    ]


def open_tokenizer(lm: LanguageModelConfig) -> Tokenizer | None:
    value = lm.tokenizer
    if value is None:
        return None
    if not isinstance(value, str):
        tokenizer = build(value, "lm.tokenizer")
        if not hasattr(tokenizer, "eos_token_id"):
            raise SamplingError(
                f"lm.tokenizer: a {type(tokenizer).__name__} is not a transformers tokenizer. "
                "Give one, or tokenize in a source's map and give rows of input_ids."
            )
        return TransformersTokenizer(tokenizer, lm)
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
        tokenizer = AutoTokenizer.from_pretrained(value)
    except Exception as error:
        raise SamplingError(
            f"lm.tokenizer: {value!r} cannot be loaded ({cause(error)}). Give a Hub name or a "
            "folder that holds a tokenizer."
        ) from error
    return TransformersTokenizer(tokenizer, lm)
