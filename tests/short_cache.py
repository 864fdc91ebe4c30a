"""A target worker that asks the engine that it already has for an answer, which saves a test another start."""

from actors.target_worker import TargetWorker
from pipeline.decoding.requests import DecodeOptions, Request


class AnswersWhileItCaptures(TargetWorker):
    def ask_for(self, tokens):
        self._engine("capture").submit("long", Request([5] * 10), DecodeOptions(tokens - 10))
