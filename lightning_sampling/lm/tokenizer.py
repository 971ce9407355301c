"""Tokenize texts and chats, with a transformers tokenizer or as UTF-8 bytes."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from inspect import getattr_static
from itertools import accumulate, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple, Protocol

from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.errors import SamplingError, describe_cause
from lightning_sampling.lm.chat.renderer import ChatRenderer, RenderedChat
from lightning_sampling.lm.chat.template import read_template
from lightning_sampling.lm.chat.turns import Conversation, write_call_parts
from lightning_sampling.lm.forms import Completion
from lightning_sampling.lm.row_warnings import RowWarning, note_dropped_reasoning
from lightning_sampling.lm.sample import Span
from lightning_sampling.sources.functions import build

Ids = Sequence[int]

_CALL_METHODS = (
    "__call__", "_switch_to_input_mode", "_call_one", "batch_encode_plus", "_batch_encode_plus",
    "_encode_plus", "_convert_encoding",
)  # fmt: skip
"""The methods that a tokenizer's call goes through, in some version of transformers."""
_JOIN_PROBES = ("un", "happy"), ("A:\n", "Yes"), ("A: ", "Yes"), ("A:", " Yes"), ("2+2=", "4")
"""Prompts and answers that show whether a tokenizer treats the start of a text specially."""
_LEAD_INS = "\n", "0"
"""Texts that seldom merge with what follows, which is then tokenized as from within a line."""


class Encoded(NamedTuple):
    """The tokens of one text or chat."""

    ids: list[int]
    spans: list[Span]
    """The ranges of tokens that are trained on."""
    warnings: frozenset[RowWarning] = frozenset()


class Tokenizer(Protocol):
    """What the encoder needs of a tokenizer."""

    @property
    def identity(self) -> str:
        """A key that changes when any text would get other tokens."""

    @property
    def pad_id(self) -> int:
        """The id to pad with, unless `lm.pad_id` is set."""

    @property
    def vocabulary(self) -> int:
        """The number of ids, which is one more than the largest."""

    def encode_completions(self, texts: list[Completion]) -> list[Encoded]:
        """Tokenize texts. Each gets the tokenizer's BOS, if it has one, and exactly one EOS."""

    def encode_chats(self, chats: list[Conversation]) -> list[Encoded]:
        """Render and tokenize chats, with the assistant's turns as the trained spans."""

    def encode_prompts(self, prompts: list[str | Conversation]) -> list[Encoded]:
        """Tokenize texts and chats to generate from. A chat ends in its generation prompt."""

    def decode(self, ids: Ids) -> str:
        """Return the text of some tokens, special ones included."""


class ByteTokenizer:
    """A tokenizer whose tokens 0 to 255 are UTF-8 bytes, and whose 256 ends a text or a turn."""

    identity = "bytes"
    eos_id = pad_id = 256
    vocabulary = 257

    def encode_completions(self, texts: list[Completion]) -> list[Encoded]:
        results = []
        for text in texts:
            prompt = self._to_bytes(text.prompt)
            ids = [*prompt, *self._to_bytes(text.answer), self.eos_id]
            results.append(Encoded(ids, [(len(prompt), len(ids))]))
        return results

    def encode_chats(self, chats: list[Conversation]) -> list[Encoded]:
        results = []
        for chat in chats:
            ids, spans = list[int](), []
            warnings = {RowWarning.DROPPED_SCHEMAS} if chat.tools else set()
            for index, turn in enumerate(map(write_call_parts, chat.turns)):
                if turn.calls:
                    raise SamplingError(
                        f"{turn.name} has tool_calls, and the bytes tokenizer takes only turns of "
                        "plain text. Use a tokenizer with a chat template."
                    )
                if turn.reasoning:
                    warnings.add(note_dropped_reasoning(chat.turns, index))
                ids += self._to_bytes(f"{turn.role}: ")
                begin = len(ids)
                ids += [*self._to_bytes(turn.text), self.eos_id]
                if turn.role == "assistant" and turn.text and turn.is_trained:
                    spans.append((begin, len(ids)))
            results.append(Encoded(ids, spans, frozenset(warnings)))
        return results

    def encode_prompts(self, prompts: list[str | Conversation]) -> list[Encoded]:
        results = []
        for prompt in prompts:
            if isinstance(prompt, str):
                results.append(Encoded(list(self._to_bytes(prompt)), []))
            else:
                ((ids, _, warnings),) = self.encode_chats([prompt])
                results.append(Encoded([*ids, *self._to_bytes("assistant: ")], [], warnings))
        return results

    def decode(self, ids: Ids) -> str:
        pieces = (bytes([token]) if token < self.eos_id else b"<eos>" for token in ids)
        return b"".join(pieces).decode(errors="replace")

    def _to_bytes(self, text: str) -> bytes:
        return text.encode(errors="surrogatepass")


class TransformersTokenizer:
    """Wraps a tokenizer of transformers, together with the chat options of `lm`."""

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
    def _bos_ids(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text."""
        bare, full = (self._call(["a"], special)["input_ids"][0] for special in (False, True))
        return list(full[: full.index(bare[0])]) if bare and bare[0] in full else []

    @cached_property
    def _tokenizes_apart(self) -> bool:
        """Whether a prompt and an answer that are tokenized apart decode to their joint text."""
        encode, decode = self._encode_one, self.decode
        return all(decode(encode(a) + encode(b)) == decode(encode(a + b)) for a, b in _JOIN_PROBES)

    def encode_completions(self, texts: list[Completion]) -> list[Encoded]:
        # Plain texts all have the empty prompt, and the answers of a pair share theirs.
        distinct = list(dict.fromkeys(text.prompt for text in texts))
        prompts = dict(zip(distinct, self.encode(distinct), strict=True))
        answers = self.encode([text.answer for text in texts])
        eos, eos_token, results = self.eos_id, self._tokenizer.eos_token, []
        for text, answer in zip(texts, answers, strict=True):
            prompt = prompts[text.prompt]
            ids, begin = prompt + answer, len(prompt)
            if text.prompt and not self._tokenizes_apart:
                ids, begin = self._encode_after_prompt(*text)
            if ids[: len(self._bos_ids)] != self._bos_ids:
                ids, begin = self._bos_ids + ids, begin + len(self._bos_ids)
            # A chat that was rendered beforehand has a line end after its EOS.
            if answer[-1:] != [eos] and not text.answer.rstrip().endswith(eos_token):
                ids.append(eos)
            results.append(Encoded(ids, [(begin if text.prompt else 0, len(ids))]))
        return results

    def encode_chats(self, chats: list[Conversation]) -> list[Encoded]:
        rendered = list(map(self.renderer, chats))
        if not getattr(self._tokenizer, "is_fast", False):
            return [
                Encoded(*self._encode_in_pieces(text, spans), frozenset(warnings))
                for text, spans, warnings in rendered
            ]
        texts = [chat.text for chat in rendered]
        if self._can_use_backend():
            encodings = self._tokenizer.backend_tokenizer.encode_batch(
                texts, add_special_tokens=False
            )
            all_ids = [encoding.ids for encoding in encodings]
        else:
            encoded = self._call(texts, False)
            all_ids, encodings = encoded["input_ids"], encoded.encodings
        results = zip(all_ids, encodings, rendered, strict=True)
        return [
            Encoded(ids, _to_token_spans(chat.spans, encoding), frozenset(chat.warnings))
            for ids, encoding, chat in results
        ]

    def encode_prompts(self, prompts: list[str | Conversation]) -> list[Encoded]:
        rendered = [
            RenderedChat(each, [], set())
            if isinstance(each, str)
            else self.renderer(each, as_prompt=True)
            for each in prompts
        ]
        results, encoded = [], self.encode([each.text for each in rendered])
        for prompt, ids, (_, _, warnings) in zip(prompts, encoded, rendered, strict=True):
            # A template writes the BOS itself.
            if isinstance(prompt, str) and ids[: len(self._bos_ids)] != self._bos_ids:
                ids = self._bos_ids + ids
            results.append(Encoded(ids, [], frozenset(warnings)))
        return results

    def decode(self, ids: Ids) -> str:
        return str(self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Tokenize texts without adding any special token."""
        if not self._can_use_backend():
            return list(self._call(texts, False)["input_ids"])
        # The backend is quicker, since it works out no offsets and no token's text.
        backend = self._tokenizer.backend_tokenizer
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _can_use_backend(self) -> bool:
        """Return whether the tokenizer's call would pass texts and settings on unchanged."""
        if not self._has_standard_call:
            return False
        backend = self._tokenizer.backend_tokenizer
        settings = backend.truncation, backend.padding, backend.encode_special_tokens
        return settings == (None, None, self._tokenizer.split_special_tokens)

    @cached_property
    def _has_standard_call(self) -> bool:
        """Whether this is a fast tokenizer whose class overrides no part of the call."""
        if not getattr(self._tokenizer, "is_fast", False):
            return False
        from transformers import PreTrainedTokenizerFast

        return isinstance(self._tokenizer, PreTrainedTokenizerFast) and all(
            getattr_static(self._tokenizer, step, None)
            is getattr_static(PreTrainedTokenizerFast, step, None)
            for step in _CALL_METHODS
        )

    def _encode_after_prompt(self, prompt: str, answer: str) -> tuple[list[int], int]:
        """Return the tokens of a prompt and its answer, and how many of them are the prompt's.

        The two are tokenized apart where that is possible, as in generation, so that no token
        straddles the prompt's end. But SentencePiece and WordPiece take the start of any text for
        that of a word. So the answer is tokenized after a lead-in, whose tokens are then removed,
        and the result must decode to the joint text.
        """
        joint_ids, prompt_ids = self._encode_one(prompt + answer), self._encode_one(prompt)
        wanted = self.decode(joint_ids)
        for lead_in in ("", prompt, *_LEAD_INS):
            lead_ids, ids = self._encode_one(lead_in), self._encode_one(lead_in + answer)
            candidate = prompt_ids + ids[len(lead_ids) :]
            if ids[: len(lead_ids)] == lead_ids and self.decode(candidate) == wanted:
                return candidate, len(prompt_ids)
        return joint_ids, len(commonprefix([prompt_ids, joint_ids]))

    def _encode_one(self, text: str) -> list[int]:
        return self.encode([text])[0]

    def _call(self, texts: list[str], add_special: bool) -> Any:
        return self._tokenizer(
            texts, add_special_tokens=add_special, return_attention_mask=False, verbose=False
        )

    def _encode_in_pieces(self, text: str, spans: list[Span]) -> tuple[list[int], list[Span]]:
        """Tokenize a text span by span, for a tokenizer that gives no character offsets."""
        cuts = [0, *(edge for span in spans for edge in span), len(text)]
        pieces = self.encode([text[a:b] for a, b in pairwise(cuts)])
        edges = list(accumulate(map(len, pieces)))
        ids = [token for piece in pieces for token in piece]
        return ids, list(zip(edges[::2], edges[1::2], strict=False))


def _to_token_spans(spans: list[Span], encoding: Any) -> list[Span]:
    """Convert spans of characters into spans of the tokens that overlap them.

    A binary search reads few offsets, which is far quicker than listing all of them.
    """
    tokens, offsets = range(len(encoding)), encoding.token_to_chars
    return [
        (
            bisect_right(tokens, begin, key=lambda token: offsets(token)[1]),
            bisect_left(tokens, end, key=lambda token: offsets(token)[0]),
        )
        for begin, end in spans
    ]


def choose_pad_id(lm: LanguageModelConfig, tokenizer: Tokenizer | None) -> int:
    """Return the id to pad with: `lm.pad_id`, else the tokenizer's, else 0."""
    if lm.pad_id is not None:
        return lm.pad_id
    return tokenizer.pad_id if tokenizer else 0


def open_tokenizer(lm: LanguageModelConfig) -> Tokenizer | None:
    """Load or build the tokenizer that `lm.tokenizer` names, if it names one."""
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
            f"lm.tokenizer: {value!r} cannot be loaded ({describe_cause(error)}). Give a Hub name "
            "or a folder that holds a tokenizer."
        ) from error
    return TransformersTokenizer(tokenizer, lm)
