"""The local model's process: an entailment model weighs each choice as a claim about the input.

Its first line is null or why it cannot load. Then it answers a line for each line, until its input ends.
A line that comes before the last is answered means that its caller has left, and that one gets null.
"""

import json
import os
import queue
import sys
import threading
from collections.abc import Callable

from keyvm.features.decisions.model import Scores
from keyvm.models.decisions import DecisionRequest, DecisionUsage

# Each choice takes a pass over the input. The more there are, the less of the input each gets.
_TOKENS_IN_A_CALL = 8192
_SHORTEST_PASS = 64
_LONGEST_PASS = 512
_TOKENS_IN_A_BATCH = 1024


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
        """Cut the text to about `most` tokens. The end often matters most, so the middle goes."""
        spans = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        if len(spans) <= most:
            return text
        return f"{text[: spans[most // 2][0]]} {text[spans[-(most // 2)][0] :]}"

    def score(self, request: DecisionRequest, is_wanted: Callable[[], bool]) -> Scores | None:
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
        odds = []
        tokens = 0
        size = _TOKENS_IN_A_BATCH // length
        for start in range(0, len(claims), size):
            if not is_wanted():
                return None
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


def _read_lines(lines: queue.SimpleQueue[bytes]) -> None:
    for line in sys.stdin.buffer:
        lines.put(line)
    # The daemon has gone, perhaps in the middle of a download.
    os._exit(0)


def main(name: str) -> None:
    # Whatever the libraries print must not be taken for an answer.
    answers, sys.stdout = sys.stdout, sys.stderr
    # Threads that spin while they wait are many times slower on a host that workspaces keep busy.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    lines = queue.SimpleQueue[bytes]()
    threading.Thread(target=_read_lines, args=(lines,), daemon=True).start()
    try:
        model = ZeroShot(name)
    except Exception as error:
        print(json.dumps(f"{type(error).__name__}: {error}"[:2000]), file=answers, flush=True)
        # An orderly exit would wait for the reader's lock.
        os._exit(1)
    print("null", file=answers, flush=True)
    while True:
        scores = model.score(DecisionRequest.model_validate_json(lines.get()), lines.empty)
        print(scores.model_dump_json() if scores else "null", file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
