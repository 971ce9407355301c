"""A preference pair as one sample: two documents, each with its own copy of the prompt.

>>> better = LanguageModelSample([1, 2, 3, 4], loss_spans=[(1, 2), (3, 4)])
>>> pair = pair_of(better, LanguageModelSample([1, 5], loss_spans=[(1, 2)]))
>>> pair.chosen_spans, pair.rejected_spans, pair.unscored_spans
(((1, 4),), ((5, 6),), ((2, 3),))
"""

from itertools import pairwise

from lightning_sampling.lm.sample import LanguageModelSample


def pair_of(better: LanguageModelSample, worse: LanguageModelSample) -> LanguageModelSample:
    """Only the better answer is in the labels: a plain loss must not learn the other."""
    joined, count = LanguageModelSample.join([better, worse]), len(better.loss_spans)
    answers = joined.loss_spans[:count], joined.loss_spans[count:]
    if not all(answers):
        return LanguageModelSample(joined.tokens, loss_spans=())
    chosen, rejected = ([(spans[0][0], spans[-1][1])] for spans in answers)
    between = [(end, begin) for spans in answers for (_, end), (begin, _) in pairwise(spans)]
    return LanguageModelSample(
        joined.tokens, joined.lengths, answers[0], chosen, rejected, unscored_spans=between
    )


def both_trained(pair: LanguageModelSample) -> LanguageModelSample:
    """The pair's two documents, with all that is scored as `loss_spans`."""
    spans = *pair.chosen_spans, *pair.rejected_spans, *pair.unscored_spans
    edges = sorted(edge for span in spans for edge in span)
    return LanguageModelSample(pair.tokens, pair.lengths, zip(edges[::2], edges[1::2], strict=True))
