"""A target worker that asks the engine that it already has for an answer, which saves a test another start."""

from actors.target_worker import TargetWorker
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.errors import UserError


class AnswersWhileItCaptures(TargetWorker):
    def refusal_of(self, tokens):
        """Return it as text, since an error would end the pool."""
        try:
            self._engine("capture").submit("long", Request([5] * 10), DecodeOptions(tokens - 10))
        except UserError as error:
            return str(error)
        return ""
