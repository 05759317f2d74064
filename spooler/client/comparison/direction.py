"""Tells from a metric's name whether its lowest or its highest value is the best."""

import re

_LOWER = re.compile(r"\w*loss(es)?|err|errors?|r?mse|mae|mape|nll|ppl|perplexity|wer|cer|fid|bp[bcd]|regret")
_HIGHER = re.compile(
    r"acc|accuracy|auc|auroc|auprc|f1|r2|recall|precision|m?ap|m?iou|dice|bleu|rouge|psnr|ssim|ndcg|mrr|rewards?|returns?"
)


def higher_is_better(name: str) -> bool | None:
    """Returns None if the name has no well-known word, has words of both kinds, or is negated as scikit-learn's are."""
    words = re.findall(r"[a-z]+\d*", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())
    words += [word.rstrip("0123456789") for word in words]
    lower, higher = (any(map(pattern.fullmatch, words)) for pattern in (_LOWER, _HIGHER))
    return None if lower == higher or "neg" in words else higher
