"""Stock vLLM's scheduler, noting what it has verified and prefilled. vLLM takes it as `scheduler_cls`."""

import json
import os
from pathlib import Path

from vllm.v1.core.sched.scheduler import Scheduler


def add(file, rows):
    with file.open("a") as lines:
        lines.writelines(json.dumps(row) + "\n" for row in rows)


class RecordingScheduler(Scheduler):
    def schedule(self, *arguments, **options):
        step = super().schedule(*arguments, **options)
        blocks = Path(os.environ["VERIFIED_BLOCKS"])
        add(blocks, map(list, step.scheduled_spec_decode_tokens.values()))
        new = [{"prompt": one.prompt_token_ids, "cached": one.num_computed_tokens} for one in step.scheduled_new_reqs]
        add(blocks.with_name("prefills.jsonl"), new)
        add(blocks.with_name("rounds.jsonl"), step.scheduled_cached_reqs.req_ids)
        return step
