"""`submit.py ADDRESS COMMAND key=value...` runs a command on the head, with our keys and W&B's variables, and shows it.

Ray lists and logs a job's command line and environment. So both go into a private folder beside the head's token.
"""

import asyncio
import logging
import os
import shlex
import signal
import sys
import tempfile
from pathlib import Path

from ray.job_submission import JobStatus, JobSubmissionClient

PASSED_ON = ("WANDB_", "HF_TOKEN", "BLOCKDRAFT_API_KEY")
STOPPED = 130


def submit(client: JobSubmissionClient, folder: Path, arguments: list[str]) -> str:
    variables = {name: value for name, value in os.environ.items() if name.startswith(PASSED_ON) and value}
    exports = [shlex.join(["export", f"{name}={value}"]) for name, value in variables.items()]
    script = folder / "job.sh"
    script.write_bytes(os.fsencode("\n".join([*exports, shlex.join(["exec", "blockdraft", *arguments])])))
    for_actors = {}  # which fetch the target, and inherit nothing from the command
    if "HF_TOKEN" in variables:
        (folder / "hub-token").write_text(variables["HF_TOKEN"])
        for_actors["HF_TOKEN_PATH"] = str(folder / "hub-token")
    entrypoint = shlex.join(["exec", "sh", str(script)])
    return client.submit_job(entrypoint=entrypoint, submission_id=folder.name, runtime_env={"env_vars": for_actors})


async def run(client: JobSubmissionClient, folder: Path, arguments: list[str]) -> int:
    # Ending would leave the job running. Stop it, which lets it checkpoint.
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, client.stop_job, folder.name)
    job = submit(client, folder, arguments)
    async for text in client.tail_job_logs(job):
        print(text, end="", flush=True)
    while not (status := client.get_job_status(job)).is_terminal():
        await asyncio.sleep(1)
    return {JobStatus.SUCCEEDED: 0, JobStatus.STOPPED: STOPPED}.get(status, 1)


logging.disable(logging.INFO)  # Ray would say that its socket has closed
address, *arguments = sys.argv[1:]
with tempfile.TemporaryDirectory(prefix="blockdraft-", dir=Path(os.environ["RAY_AUTH_TOKEN_PATH"]).parent) as private:
    try:
        sys.exit(asyncio.run(run(JobSubmissionClient(address), Path(private), arguments)))
    except (OSError, RuntimeError) as error:
        sys.exit(f"The head has stopped or does not answer ({error}). Run the same command again to go on.")
