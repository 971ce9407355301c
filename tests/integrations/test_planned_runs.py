"""Runs that are planned in tokens, with stages at a share of the steps and with batch sizes."""

from collections import Counter
from itertools import islice

import pytest

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.integrations.namespaces import Callback

from support.chats import tokenizer
from support.data import Numbers, batches, drawn, flat, numbered, order, write_jsonl
from support.ranks import on_ranks
from support.training import Recorder, check_every_resume, fit

# Counts as tokens


def texts(letter, count, tokens):
    """Rows of so many tokens each, with the end token."""
    rows = [{"text": f"{n:03}".ljust(tokens - 1, letter)} for n in range(count)]
    return {"path": write_jsonl(f"{letter}.jsonl", rows)}


def planned(packing="none", long=None, short=None, **module):
    sources = {
        "long": texts("l", 60, 20) | (long or {}),
        "short": texts("s", 60, 10) | (short or {}),
    }
    lm = {"tokenizer": tokenizer(), "max_length": 20, "packing": packing}
    return SamplingDataModule(sources, 1, lm=lm, **module)


def tokens_by_sample(data):
    return [
        (data.origin.sources[0], batch["input_ids"].numel()) for batch in data.train_dataloader()
    ]


@pytest.mark.parametrize("packing", ["none", "concat"])
@pytest.mark.parametrize("count", ["600 tokens", "0.6k tokens", "6e2 tokens", "0.0006M tokens"])
def test_an_epoch_has_the_tokens_asked_for(packing, count):
    data = planned(packing, {"weight": 1}, {"weight": 1}, epoch_size=count)
    assert sum(tokens for _, tokens in tokens_by_sample(data)) == 600


@pytest.mark.parametrize("streaming", [False, True])
def test_a_source_gives_at_most_its_tokens(streaming):
    short = {"max_samples": "200 tokens", "streaming": streaming}
    data = planned(long={"max_samples": "200 tokens"}, short=short)
    assert Counter(tokens_by_sample(data)) == {("long", 20): 10, ("short", 10): 20}


def test_a_stage_starts_after_its_tokens_and_the_epoch_counts_each_stage_at_its_lengths():
    schedule = [{"from_sample": "400 tokens", "weights": {"long": 0, "short": 1}}]
    data = planned("none", {"weight": 1}, {"weight": 0}, epoch_size="500 tokens", schedule=schedule)
    assert tokens_by_sample(data) == [("long", 20)] * 20 + [("short", 10)] * 10


def test_a_run_in_tokens_is_the_run_in_samples_and_resumes_from_it():
    in_samples = planned("concat", {"weight": 1}, {"weight": 1}, epoch_size=30).train_dataloader()
    batches = iter(in_samples)
    next(batches)
    state = in_samples.state_dict()
    data = planned("concat", {"weight": 1}, {"weight": 1}, epoch_size="600 tokens")
    loader = data.train_dataloader()
    loader.load_state_dict(state)
    assert [b["input_ids"].tolist() for b in loader] == [b["input_ids"].tolist() for b in batches]


@pytest.mark.parametrize("start", [{"from_epoch": 1}, {"from_step": 3}, {"from_sample": 99}])
def test_a_stage_that_would_change_the_tokens_of_an_epoch_is_refused(start):
    def data(packing):
        options = {"epoch_size": "600 tokens", "schedule": [start | {"weights": {"short": 9}}]}
        return planned(packing, {"weight": 1}, {"weight": 0}, **options)

    with pytest.raises(SamplingError, match=r"epoch_size: .* from 10 to 20, so schedule\.0"):
        data("none").setup("fit")
    assert sum(tokens for _, tokens in tokens_by_sample(data("concat"))) == 600


def test_no_tokens_turn_a_source_off():
    data = planned(long={"max_samples": "0 tokens"})
    assert set(tokens_by_sample(data)) == {("short", 10)}


@pytest.mark.parametrize(
    ("count", "message"),
    [
        ("2G tokens", "is no count of tokens"),
        ("1,000 tokens", "is no count of tokens"),
        ("1.5 tokens", "not a whole number of tokens"),
        ("0 tokens", "is too small"),
        ("2B tokens", "which only lm makes"),
    ],
)
def test_bad_counts_of_tokens(count, message):
    with pytest.raises(SamplingError, match=f"epoch_size: .*{message}"):
        numbered({"a": 5}, epoch_size=count)


def test_stages_in_tokens_and_in_samples_must_be_in_order():
    starts = "400 tokens", 10
    schedule = [{"from_sample": start, "weights": {"long": 2}} for start in starts]
    with pytest.raises(SamplingError, match=r"schedule.1.*not after the stage before"):
        planned("none", {"weight": 1}, {"weight": 0}, schedule=schedule).setup("fit")


# A share of the steps


def annealed(*starts, **module):
    weights = [{"web": 0, "books": 1}, {"web": 1, "books": 0}]
    schedule = [{"from_step": s, "weights": w} for s, w in zip(starts, weights, strict=False)]
    options = {"web": {"weight": 1}, "books": {"weight": 0}}
    module = {"batch_size": 2, "epoch_size": 10, "schedule": schedule} | module
    return numbered({"web": 30, "books": 30}, options, **module)


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step >= self.step


def first_step_of_books(steps):
    sources = [(step["at"][2], step["origin"][0][0]) for step in steps]
    first = min(step for step, source in sources if source == "books")
    assert all((source == "books") == (step >= first) for step, source in sources)
    return first


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"max_epochs": 2}, 8),
        ({"max_steps": 20}, 16),
        ({"max_steps": 12, "max_epochs": 1}, 4),
        ({"max_epochs": 5, "accumulate_grad_batches": 2}, 12),
        ({"max_epochs": 5, "limit_train_batches": 2}, 8),
    ],
)
def test_a_stage_starts_at_its_share_of_the_steps(options, step):
    steps = fit(annealed("80%"), **options).steps
    assert first_step_of_books(steps) == step
    assert steps == fit(annealed(step), **options).steps


def test_a_share_resumes_exactly():
    assert first_step_of_books(check_every_resume(lambda: annealed("60%"))) == 6


def test_a_checkpoint_keeps_the_step_and_a_new_run_has_its_own():
    data = annealed("60%")
    fit(data, max_steps=10, callbacks=[StopAt(3)]).trainer.save_checkpoint("a.ckpt")
    assert first_step_of_books(fit(annealed("60%"), None, "a.ckpt", max_steps=30).steps) == 6
    assert first_step_of_books(fit(data, max_steps=30).steps) == 18


def test_a_share_may_be_added_on_resume_unless_it_has_passed():
    fit(annealed(), max_steps=4).trainer.save_checkpoint("a.ckpt")
    assert first_step_of_books(fit(annealed("60%"), None, "a.ckpt", max_steps=10).steps) == 6
    with pytest.raises(SamplingError, match="is step 2, and the run has come to step 4"):
        fit(annealed("20%"), None, "a.ckpt", max_steps=10)


def anneal_on_a_rank():
    data = annealed("50%", batch_size=1, num_workers=1)
    model = fit(data, max_epochs=2, devices=2, strategy="ddp", callbacks=[StopAt(7)])
    model.trainer.save_checkpoint("a.ckpt")
    return model.steps


def test_two_ranks_start_the_stage_together_and_one_rank_goes_on():
    whole = [step["values"] for step in fit(annealed("50%"), max_epochs=2).steps]
    ranks = on_ranks(2, anneal_on_a_rank)
    assert list(map(first_step_of_books, ranks)) == [5, 5]
    rest = fit(annealed("50%"), None, "a.ckpt", max_epochs=2).steps
    steps = [flat(step["values"] for step in both) for both in zip(*ranks, strict=True)]
    assert steps + [step["values"] for step in rest] == whole


def test_two_shares_fit_into_a_fast_dev_run():
    assert len(fit(annealed("50%", "80%"), fast_dev_run=True).steps) == 1


class Manual(Recorder):
    automatic_optimization = False


def test_a_share_needs_a_known_number_of_steps():
    for model, options in ((None, {"max_epochs": -1}), (Manual(), {"max_epochs": 2})):
        with pytest.raises(SamplingError, match=r"schedule.0.from_step: .*Set its max_steps"):
            fit(annealed("80%"), model, **options)
    data = annealed("80%")
    assert "waits for 80% of a trainer's steps" in str(data.preview())
    for use in (lambda: next(iter(data.train_dataloader())), lambda: data.origin_at_step(3)):
        with pytest.raises(SamplingError, match="Give the step as a number"):
            use()


@pytest.mark.parametrize("starts", [["100%"], ["-5%"], ["half%"], ["80%", "50%"], ["80%", 3]])
def test_bad_shares(starts):
    with pytest.raises(SamplingError, match=r"schedule.*from_step"):
        fit(annealed(*starts), max_steps=10)


# A stage's batch size


def ramped(start, size=4, **module):
    module = {"batch_size": 2, "schedule": [start | {"batch_size": size}]} | module
    return numbered({"a": 14, "b": 10}, **module)


@pytest.mark.parametrize(
    ("start", "sizes"),
    [
        ({"from_sample": 7}, [[2, 2, 2, 2, 4, 4, 4, 4], [4] * 6]),
        ({"from_step": 3}, [[2, 2, 2, 4, 4, 4, 4, 2], [4] * 6]),
        ({"from_step": 14}, [[2] * 12, [2, 2, 4, 4, 4, 4, 4]]),
        ({"from_epoch": 1}, [[2] * 12, [4] * 6]),
    ],
)
def test_a_stage_sets_the_batch_size_and_leaves_the_order(start, sizes):
    data, plain = ramped(start), numbered({"a": 14, "b": 10})
    loader, steps = data.train_dataloader(), []
    ahead = [data.origin_at_step(step).rows for step in range(len(flat(sizes)))]
    for epoch in range(2):
        length, given = len(loader), drawn(data, loader)
        assert (list(map(len, given)), length) == (sizes[epoch], len(sizes[epoch]))
        assert flat(given) == order(plain, epoch)
        steps += [[row for _, row in batch] for batch in given]
    assert ahead == steps == [data.origin_at_step(step).rows for step in range(len(steps))]


def test_a_smaller_batch_takes_what_drop_last_would_leave():
    data = ramped({"from_sample": 20}, 2, batch_size=10, drop_last=True)
    assert list(map(len, batches(data))) == [10, 10, 2, 2]


@pytest.mark.parametrize(
    ("start", "module", "options"),
    [
        ({"from_sample": 17}, {}, {}),
        ({"from_step": 2}, {}, {"accumulate_grad_batches": 2}),
        ({"from_step": "50%"}, {"batching": "per_source"}, {}),
        ({"from_step": 3}, {"bucketing": {"by": "id", "window": 10}}, {}),
    ],
)
def test_a_ramp_resumes_exactly_and_has_the_estimated_steps(start, module, options):
    def make():
        return ramped(start, 6, **{"batch_size": 3} | module)

    steps = check_every_resume(make, lambda: Recorder(scheduled=True), **options)
    assert Counter(flat(step["origin"] for step in steps)) == Counter(
        order(numbered({"a": 14, "b": 10})) * 2
    )
    trainer = fit(make(), Recorder(scheduled=True), max_epochs=2, **options).trainer
    assert trainer.lr_scheduler_configs[0].scheduler.total_iters == trainer.global_step


@pytest.mark.parametrize(("size", "step", "total"), [(4, 12, 24), (1, 24, 48)])
def test_a_share_counts_the_steps_that_its_own_batch_size_gives(size, step, total):
    steps = fit(ramped({"from_step": "50%"}, size), max_epochs=3).steps
    assert [len(each["origin"]) for each in steps] == [2] * step + [size] * (total - step)


@pytest.mark.parametrize(("rows", "sizes"), [(42, {"30%": 8, "70%": 2}), (74, {"86%": 1})])
def test_the_estimate_holds_where_a_share_lowers_the_batch_size(rows, sizes):
    schedule = [{"from_step": share, "batch_size": size} for share, size in sizes.items()]
    data = numbered({"a": rows}, batch_size=4, schedule=schedule)
    trainer = fit(data, Recorder(scheduled=True), max_epochs=3).trainer
    assert trainer.lr_scheduler_configs[0].scheduler.total_iters == trainer.global_step
    assert trainer.estimated_stepping_batches == trainer.global_step


def test_validation_is_spaced_by_the_steps_that_a_coming_stage_leaves():
    class Validated(Recorder):
        def on_validation_start(self):
            at_steps.append(self.global_step)

    schedule, at_steps = [{"from_step": 28, "batch_size": 6}], []
    data = SamplingDataModule({"a": {"dataset": Numbers(22), "val_split": 2}}, schedule=schedule)
    fit(data, Validated(), max_epochs=2, val_check_interval=0.5, num_sanity_val_steps=0)
    assert at_steps == [10, 20, 25, 30]


def test_the_table_of_a_run_that_has_begun_starts_at_its_step():
    loader = numbered({"a": 14, "b": 10}, batch_size=1).train_dataloader()
    list(islice(loader, 8))
    (data := ramped({"from_step": 10})).load_state_dict(loader.state_dict())
    run = data.preview(max_epochs=1).to_dict()["run"]
    assert [(stage["from_step"], stage["steps"]) for stage in run["stages"]] == [(8, 2), (10, 3)]


def test_a_ramp_may_be_added_edited_and_removed_on_resume():
    def go_on(data, state, steps=None):
        loader = data.train_dataloader()
        loader.load_state_dict(state)
        return drawn(data, islice(loader, steps)), loader.state_dict()

    plain = numbered({"a": 14, "b": 10}, batch_size=2)
    given, state = go_on(plain, plain.train_dataloader().state_dict(), 2)
    for size in (4, 3):
        more, state = go_on(ramped({"from_step": 3}, size), state, 2)
        given += more
    rest, _ = go_on(last := ramped({"from_step": 3}, 3, batch_size=1), state)
    assert list(map(len, given + rest)) == [2, 2, 2, 4, 3, 3, 3, 3, 2]
    assert [last.origin_at_step(n).rows for n in range(9)] == [
        [row for _, row in batch] for batch in given + rest
    ]
    assert flat(given + rest) == order(numbered({"a": 14, "b": 10}))


def planned_run(batch_size, **module):
    schedule = [
        {"from_sample": "240 tokens", "batch_size": 2 * batch_size},
        {"from_step": "80%", "weights": {"long": 0, "short": 1}},
    ]
    module |= {"epoch_size": "1200 tokens", "schedule": schedule, "num_workers": 1}
    data = planned("concat", {"weight": 1, "streaming": True}, {"weight": 0}, **module)
    data.batch_size = batch_size
    return data


class OnTokens(Recorder):
    def forward(self, batch):
        return super().forward({"ids": batch["input_ids"]})


def run_the_plan_on_a_rank():
    model = fit(
        planned_run(1), OnTokens(), max_epochs=1, devices=2, strategy="ddp", callbacks=[StopAt(9)]
    )
    model.trainer.save_checkpoint("a.ckpt")
    return model.steps


def test_a_planned_run_goes_on_from_two_ranks_on_one():
    rehearsal = planned_run(2, stream_layout={"ranks": 2, "workers": 1})
    whole = [step["values"] for step in fit(rehearsal, OnTokens(), max_epochs=1).steps]
    assert list(map(len, whole)) == [2] * 6 + [4] * 12
    ranks = on_ranks(2, run_the_plan_on_a_rank)
    rest = fit(planned_run(2), OnTokens(), "a.ckpt", max_epochs=1).steps
    steps = [flat(step["values"] for step in both) for both in zip(*ranks, strict=True)]
    assert steps + [step["values"] for step in rest] == whole


def test_the_preview_shows_the_run_by_stage():
    data = planned_run(2)
    assert data.preview().to_dict()["run"] is None
    preview = data.preview(max_epochs=1)
    run = preview.to_dict()["run"]
    keys = "from_step", "steps", "batch_size", "tokens"
    assert [[stage[key] for key in keys] for stage in run["stages"]] == [
        [0, 6, 2, 240],
        [6, 9, 4, 720],
        [15, 3, 4, 240],
    ]
    assert (run["steps"], run["tokens"], run["repeats"]) == (18, 1200, {"long": None, "short": 0.4})
    assert "whole run          0     18           -   1,200" in str(preview)
    assert data.preview(max_steps=100).to_dict()["run"]["stages"][-1]["from_step"] == 80
    assert data.preview().to_dict()["run"] is None


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ({"bucketing": {"by": "id", "max_total": 99}}, "would size no batch"),
        ({"repeat_each": 3, "batch_size": 3}, "no multiple of repeat_each"),
    ],
)
def test_bad_batch_sizes_of_stages(module, message):
    with pytest.raises(SamplingError, match=f"schedule.0.batch_size: 4 .*{message}"):
        ramped({"from_epoch": 1}, **module)
