"""The actor that starts a launch command as a server, and times it."""

import os
import pkgutil
import signal
import statistics
import time
import traceback
from dataclasses import replace
from typing import Any

from actors.engines.protocol import EngineSetup
from actors.engines.registry import SERVERS
from actors.engines.server import Effort, Server
from actors.engines.trials import WARM_UP_TOKENS, Trial, Visit, run_trial
from actors.runtime.hardware import Hardware
from pipeline.data.chat.thinking import ThinkingFinder
from pipeline.decoding.requests import DecodeOptions
from pipeline.errors import in_one_line, joined_lines

BUSIEST_CLIENT = 0.8  # the share of the time that the client may work. Beyond it, answers wait to be read.
EXIT_SECONDS = 1  # that a failing server gets to write its cause


class ServerWorker:
    def __init__(self, hardware: Hardware, setup: EngineSetup, template_options: dict[str, Any] | None = None) -> None:
        hardware.claim()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})  # by which a server ends its own processes
        for name in [name for name in os.environ if name.startswith("OPENAI_")]:
            del os.environ[name]  # they are meant for another server, and OPENAI_LOG would have prompts logged
        self._hardware = hardware
        self._setup = setup
        self._engine = SERVERS[setup.name]
        self._thinking = ThinkingFinder(setup.target, template_options)
        self._server: Server | None = None

    def time(self, command: str, trials: list[Trial], options: DecodeOptions) -> Visit | str:
        """Run the trials on this command's server, or say why that failed."""
        trials = [trial.mapped(self._thinking.marked) for trial in trials]
        if self._server and self._server.command != command:
            self.close()
        is_new = self._server is None
        offset = self._hardware.log.size()
        what = "could not start"
        try:
            server = self._server or self._start(command)
            what, offset = "failed", self._hardware.log.size()
            if is_new and trials and server.compiles:
                _warm_up(server, trials[0], options)
            return _visit(server, trials, options)
        except Exception as error:  # a newer engine's replies may have another form, too
            return f"{self._engine.title} {what} ({self._give_up(error, offset)})."
        finally:
            self._hardware.log.hide_secrets()

    def close(self) -> None:
        if self._server:
            self._server.stop()
            self._server = None

    def _start(self, command: str) -> Server:
        self._hardware.log.add(f"Starting {command}")
        with self._hardware.pulse.loading(), self._setup.target.loading():
            server = self._server = pkgutil.resolve_name(str(self._engine.server))(command, self._setup, self._hardware)
            server.wait_until_ready()
        return server

    def _give_up(self, error: Exception, offset: int) -> str:
        """Stop the server, and return the cause. What the client raises is often only the echo of that."""
        time.sleep(EXIT_SECONDS)
        log = self._hardware.log
        ending = self._server.process.ending() if self._server else None
        cause = log.first_cause(offset)
        if cause is None and ending:
            last_lines = log.file.read_bytes()[offset:].decode(errors="replace").splitlines()[-1:] if log.file else []
            cause = joined_lines(" after it wrote: ".join([f"its process {ending}", *last_lines]))
        self.close()
        traceback.print_exception(error)
        return cause or in_one_line(error)


def _warm_up(server: Server, trial: Trial, options: DecodeOptions) -> None:
    """A first request compiles kernels and grammars' tables."""
    brief = replace(trial.others[0], room=min(4 * WARM_UP_TOKENS, trial.others[0].longest_answer(options)))
    run_trial(server, Trial(1, [brief], [brief], 0), options)


def _visit(server: Server, trials: list[Trial], options: DecodeOptions) -> Visit:
    lengths = [len(one.input_ids) + trial.answer_tokens for trial in trials for one in (*trial.timed, *trial.others)]
    most_running = server.most_running(statistics.fmean(lengths or [1]))
    timings, left_out = {}, {}
    for trial in trials:
        load = trial.load
        if load > most_running:
            left_out[load] = f"The server has room for {most_running} such requests at once, and not for {load}."
            continue
        effort = server.effort = Effort()
        timed = run_trial(server, trial, options)
        if effort.processor_seconds > BUSIEST_CLIENT * effort.seconds:
            left_out[load] = f"At a load of {load}, our client could not read the answers as fast as they came."
        else:
            timings[load] = timed
    return Visit(timings, left_out, most_running, server.cache_tokens)
