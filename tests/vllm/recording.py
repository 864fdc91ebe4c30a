"""Stock vLLM's scheduler, noting each block that it has verified. vLLM takes it as `scheduler_cls`."""

import json
import os
from pathlib import Path

from vllm.v1.core.sched.scheduler import Scheduler


class RecordingScheduler(Scheduler):
    def schedule(self, *arguments, **options):
        step = super().schedule(*arguments, **options)
        with Path(os.environ["VERIFIED_BLOCKS"]).open("a") as file:
            file.writelines(json.dumps(list(block)) + "\n" for block in step.scheduled_spec_decode_tokens.values())
        return step
