"""Train with a loss of your own: isograd sft --config examples/sft.yaml --loss examples/own_loss.py:focal"""

from isograd import Mean, Term, Tokens


def focal(tokens: Tokens) -> dict:
    logprobs = tokens["logprobs"]  # one for each scored token
    doubt = 1 - logprobs.exp()
    return {"focal": Term(-(doubt**2) * logprobs, tokens), "doubt": Mean(doubt, tokens)}
