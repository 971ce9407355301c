"""Train a matrix of conversations under the published chat templates that trl ships.

    python -m benchmarks.chat_matrix [--verbose] [NAME ...]

A cell is judged without our own reading of the template: by the conversation's words, by a list of
each family's stop tokens, by transformers' rendering, and by the generation markers of trl's
training twin of the template where that renders the same text.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from collections import Counter
from importlib.util import find_spec
from itertools import groupby, product
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from benchmarks.conversations import CONVERSATIONS, Case
from lightning_sampling import SamplingDataModule, SamplingError

STOPS = (
    "</s> <|im_end|> <|eot_id|> <|eom_id|> <|end|> <end_of_turn> <turn|> <|tool_response> <|eot|> "
    "<|END_OF_TURN_TOKEN|> <｜end▁of▁sentence｜> <|return|> <|call|> </assistant> "
    "<end_of_utterance> <|content_model_end_sampling|>"
).split()
FAMILY_STOPS = {"glm": ["<|user|>", "<|observation|>"]}
# What Gemma 4's generation prompts give is context to us, and what they withhold is trained.
GEMMA_4_HEADERS = {"thought", "model"}
TAG = re.compile(r"""<[^<>\s'"{}=]+>|\[/?[A-Z_]+\]""")
DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d [A-Z][a-z]+ \d{4}")

RIGHT, COUNTED = "right", "right, with earlier reasoning dropped and counted"
ACCEPTED = "stops, and is right with `allow_dropped`"
UNRENDERABLE, REFUSED = "refused: the template cannot render it", "refused, though it can"
WRONG = "wrong"


def make_tokenizer(template: str) -> PreTrainedTokenizerFast:
    """A small byte-level BPE in which every tag of the template is one token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([template, *(str(case.row) for case in CONVERSATIONS)], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(sorted(set(TAG.findall(template))))
    tokenizer.chat_template = template
    return tokenizer


def native_renderings(case: Case, tokenizer: PreTrainedTokenizerFast, **options: object) -> list:
    """What transformers makes of every usual spelling that loses none of the turns."""
    results = []
    for messages, tools in case.spellings():
        try:
            arguments = {"tools": tools, **case.row.get("chat_template_kwargs", {})}
            text = tokenizer.apply_chat_template(messages, tokenize=False, **arguments | options)
        except Exception:
            continue
        if all(word in text for word in case.trained + case.context) and not is_garbled(text):
            results.append((text, messages, arguments))
    return results


def is_garbled(text: str) -> bool:
    """SmolLM3 prints its schemas as Python does, but no template means to print a turn so."""
    return bool(re.search(r"""\{'type': 'text'|\{'port': 'D|\\"port\\"|:\w+\{\{""", text))


def marked_by_twin(case: Case, tokenizer: PreTrainedTokenizerFast, twin: str, ids: list[int]):
    for _, messages, arguments in native_renderings(case, tokenizer, chat_template=twin):
        marked = tokenizer.apply_chat_template(
            messages, chat_template=twin, return_assistant_tokens_mask=True, **arguments
        )
        if marked["input_ids"] == ids[: len(marked["input_ids"])]:
            return marked["assistant_masks"]
    return None


def fault(case: Case, name: str, tokenizer, twin: str | None, batch, counted: str) -> str | None:
    ids, is_trained = batch.input_ids[0].tolist(), (batch.labels[0] != -100).tolist()
    runs = groupby(zip(ids, is_trained, strict=True), key=lambda pair: pair[1])
    answers = [tokenizer.decode([token for token, _ in run]) for trained, run in runs if trained]
    text, trained = tokenizer.decode(ids), "".join(answers)
    stops = FAMILY_STOPS.get(name[:3], STOPS)

    def plain(rendered: str) -> str:
        # A stop that the template lacks is added, results may name their call, and dates differ.
        return DATE.sub("", re.sub("|".join(map(re.escape, stops)) + r"|call\d{5}", "", rendered))

    natives = [plain(native) for native, *_ in native_renderings(case, tokenizer)]
    if plain(text) not in natives:
        return f"is not the template's text: {text!r}"
    rendered_reasoning = [word for word in case.reasoning if word in text]
    if missing := [word for word in case.trained + rendered_reasoning if word not in trained]:
        return f"does not train {missing}"
    if leaked := [word for word in case.context + case.schemas if word in trained]:
        return f"trains {leaked}"
    for answer in answers:
        # gpt-oss closes its reasoning with the token that also closes an earlier answer.
        last = answer.rpartition("<|start|>")[2] if name == "gptoss" else answer
        if sum(map(last.count, stops)) != 1 or not answer.endswith(tuple(stops)):
            return f"does not end in one stop token: {answer!r}"
    for what, words in (("reasoning", case.reasoning), ("schemas", case.schemas)):
        if any(word not in text for word in words) != (what in counted):
            return f"is wrong about dropped {what}: {counted!r}"
    if twin and (marked := marked_by_twin(case, tokenizer, twin, ids)):
        differing = (t for t, a, b in zip(ids, is_trained, marked, strict=False) if a != bool(b))
        rest = set(re.findall(r"\w+", TAG.sub(" ", tokenizer.decode(list(differing)))))
        # Some twins leave rendered reasoning untrained, which is judged above.
        rest -= set(re.findall(r"\w+", " ".join(case.reasoning))) | GEMMA_4_HEADERS
        if rest and not case.has_untrained_answer:
            return f"differs from trl's generation markers in {sorted(rest)}"
    return None


def judge(case: Case, name: str, tokenizer, twin: str | None, allowed=()) -> tuple[str, str]:
    lm = {"tokenizer": tokenizer, "max_length": 8192, "allow_dropped": list(allowed)}
    data = SamplingDataModule({"s": [case.row]}, lm=lm)
    try:
        batch = next(iter(data.train_dataloader()))
    except SamplingError as error:
        if named := re.search(r"allow_dropped: \[(.*)\]", str(error)):
            return judge(case, name, tokenizer, twin, named[1].split(", "))
        return REFUSED if native_renderings(case, tokenizer) else UNRENDERABLE, str(error)
    stats = data.preview().to_dict()["sources"]["s"]["lm"]["train"]
    counted = " ".join(key for key, count in stats.items() if key.endswith("_rows") and count)
    if found := fault(case, name, tokenizer, twin, batch, counted):
        return WRONG, found
    text = tokenizer.decode(batch.input_ids[0])
    if any(word not in text for word in case.schemas) != ("tools" in allowed):
        return WRONG, f"is wrong to stop, or not to stop, for its schemas: {allowed}"
    if "reasoning" in allowed and all(word in text for word in case.reasoning[-1:]):
        return WRONG, "stops although the last reasoning is there"
    return ACCEPTED if allowed else COUNTED if counted else RIGHT, ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="templates; by default all")
    parser.add_argument("--verbose", action="store_true", help="print every refusal too")
    options = parser.parse_args()
    folder = Path(find_spec("trl").origin).parent / "chat_templates"
    names = options.names or sorted(
        path.stem for path in folder.glob("*.jinja") if not path.stem.endswith("_training")
    )
    tokenizers = {name: make_tokenizer((folder / f"{name}.jinja").read_text()) for name in names}
    verdicts = {case.name: Counter() for case in CONVERSATIONS}
    for name, case in product(names, CONVERSATIONS):
        twin = folder / f"{name}_training.jinja"
        verdict, why = judge(case, name, tokenizers[name], twin.exists() and twin.read_text())
        verdicts[case.name][verdict] += 1
        if verdict in (WRONG, REFUSED) or (why and options.verbose):
            print(f"{name}, {case.name}: {verdict}: {why}", file=sys.stderr)

    columns = RIGHT, COUNTED, ACCEPTED, UNRENDERABLE, REFUSED, WRONG
    total = sum(verdicts.values(), Counter())
    print(f"| conversation | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for title, counts in (verdicts | {"**all**": total}).items():
        print(f"| {title} | {' | '.join(f'{counts[column]:,}' for column in columns)} |")
    right = total[RIGHT] + total[COUNTED] + total[ACCEPTED]
    renderable = total.total() - total[UNRENDERABLE]
    print(json.dumps({"templates": len(names), "right": right, "renderable": renderable}))
    sys.exit(bool(total[WRONG]) or right < 0.95 * renderable)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LIGHTNING_SAMPLING_CACHE"] = cache
        main()
