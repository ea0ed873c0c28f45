"""The request that scores a tree of labels after one prompt."""

from paddle_infer.engine.requests.base import Request
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.engine.sequence import Sequence
from paddle_infer.generation.label_tree import ROOT, LabelTree
from paddle_infer.generation.labels import Classification
from paddle_infer.generation.logprobs import logprobs_of
from paddle_infer.processing.prompt import EncodedPrompt
from paddle_infer.query import Answers, Query, Scoring


class ClassificationRequest(Request[Classification]):
    """Runs the prompt once, and forks it where labels part. Tokens that labels share are computed once too."""

    def __init__(self, prompt: EncodedPrompt, tree: LabelTree) -> None:
        length = len(prompt.lead)
        super().__init__(prompt, first_logit_position=length - 1, longest=length + tree.depth - 1)
        self._tree, self._prompt_tokens = tree, len(prompt.token_ids)
        self._logprobs: list[float] = []  # Of the path to each node. A request that only waits holds none.
        self._unscored: dict[Sequence, list[int]] = {}  # The nodes whose logits each sequence has yet to deliver.
        self._follow(self.root, ROOT)

    def ask(self, sequence: Sequence, rows: range, query: Query) -> None:
        for row, node in zip(rows, self._unscored[sequence], strict=False):
            query.scorings[row] = Scoring(tuple(self._tree.children[node]))

    def advance(
        self, sequence: Sequence, rows: range, drawn: list[int], answers: Answers, scheduler: Scheduler
    ) -> None:
        logprobs = self._logprobs = self._logprobs or [0.0] * len(self._tree.children)
        nodes = self._unscored.pop(sequence)
        for row, node in zip(rows, nodes, strict=False):
            found = logprobs_of(answers, row).of
            for token, child in self._tree.children[node].items():
                logprobs[child] = logprobs[node] + found[token]
        if sequence.has_work:
            self._unscored[sequence] = nodes[len(rows) :]
            return
        for token, node in self._tree.branches(nodes[-1]):
            branch = self._fork(sequence, scheduler)
            branch.tokens.append(token)
            self._follow(branch, node)
        self._drop(sequence, scheduler)
        if not self.sequences:
            self._logprobs = []
            self.finish(self._tree.classification(logprobs, self._prompt_tokens), scheduler)

    def _follow(self, sequence: Sequence, node: int) -> None:
        """Extends a sequence that has reached the node up to the next fork, so that one step can compute it all."""
        nodes = self._unscored[sequence] = [node]
        while len(branches := self._tree.branches(nodes[-1])) == 1:
            token, child = branches[0]
            sequence.tokens.append(token)
            nodes.append(child)
