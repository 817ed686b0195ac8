"""The local model's process: an entailment model weighs each choice as a claim about the input.

Its first line is null or why it cannot load. Then it answers a line for each line, until its input ends.
"""

import json
import sys

from keyvm.decisions.model import Scores
from keyvm.models.decisions import DecisionRequest, DecisionUsage

# Each choice takes a pass over the input. The more there are, the less of the input each gets.
_TOKENS_IN_A_CALL = 16_384
_SHORTEST_PASS, _LONGEST_PASS = 64, 512
_TOKENS_IN_A_BATCH = 2048


class ZeroShot:
    def __init__(self, name: str) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(name)
        self._model = AutoModelForSequenceClassification.from_pretrained(
            name, dtype=torch.float32, use_safetensors=True
        ).eval()
        labels = {label.lower(): number for label, number in self._model.config.label2id.items()}
        if "entailment" not in labels:
            raise ValueError("it has no label `entailment`, so it is no zero-shot model")
        self._entailment = labels["entailment"]

    def _shortened(self, text: str, most: int) -> str:
        """To about that many tokens. What was said last often matters most, so the middle goes."""
        spans = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        if len(spans) <= most:
            return text
        return f"{text[: spans[most // 2][0]]} {text[spans[-(most // 2)][0] :]}"

    def score(self, request: DecisionRequest) -> Scores:
        import torch

        counts = [len(question.choices) for question in request.questions]
        length = max(_SHORTEST_PASS, min(_LONGEST_PASS, _TOKENS_IN_A_CALL // sum(counts)))
        claims = [
            f"{self._shortened(question.instructions, length // 4)} "
            f"{self._shortened(choice.description, length // 4).rstrip('.')}."
            for question in request.questions
            for choice in question.choices
        ]
        text = self._shortened(
            request.input, length - max(map(len, self._tokenizer(claims)["input_ids"])) - 2
        )
        odds, tokens, size = [], 0, _TOKENS_IN_A_BATCH // length
        for start in range(0, len(claims), size):
            some = claims[start : start + size]
            batch = self._tokenizer(
                [text] * len(some),
                some,
                padding=True,
                truncation=True,
                max_length=length,
                return_tensors="pt",
            )
            with torch.inference_mode():
                entailed = self._model(**batch).logits.double().softmax(-1)[:, self._entailment]
            odds.append(entailed.logit(eps=1e-12))
            tokens += int(batch["attention_mask"].sum())
        return Scores(
            weights=[one.softmax(0).tolist() for one in torch.cat(odds).split(counts)],
            usage=DecisionUsage(input_tokens=tokens),
            input_truncated=text != request.input,
        )


def main(name: str) -> None:
    # Whatever the libraries print must not be taken for an answer.
    answers, sys.stdout = sys.stdout, sys.stderr
    try:
        model = ZeroShot(name)
    except Exception as error:
        return print(json.dumps(f"{type(error).__name__}: {error}"[:2000]), file=answers, flush=True)
    print("null", file=answers, flush=True)
    for line in sys.stdin.buffer:
        print(
            model.score(DecisionRequest.model_validate_json(line)).model_dump_json(), file=answers, flush=True
        )
    return None


if __name__ == "__main__":
    main(sys.argv[1])
