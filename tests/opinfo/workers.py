"""Entries run in worker processes, so that a crash, a hang or a device-side assert costs one entry."""

import multiprocessing
import traceback
import warnings

from tests.opinfo.outcome import Outcome

_SECONDS_PER_ENTRY = 600
_SECONDS_TO_EXIT = 10


class Worker:
    def __init__(self, settings):
        self._settings = settings
        self._start()

    def check(self, name):
        self._pipe.send(name)
        try:
            answered = self._pipe.poll(_SECONDS_PER_ENTRY)
            outcome = self._pipe.recv() if answered else Outcome(name, failures=["it did not finish"])
        except (EOFError, ConnectionError):
            outcome = Outcome(name, failures=["its process died"])
        if outcome.failures and not outcome.samples:  # the process may be unfit for more
            self.stop()
            self._start()
        return outcome

    def stop(self):
        self._pipe.close()
        self._process.join(_SECONDS_TO_EXIT)
        self._process.kill()
        self._process.join()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, self._settings), daemon=True)
        self._process.start()
        other_end.close()
        self.names = self._pipe.recv()  # of all the entries


def _serve(pipe, settings):
    import gc
    import logging

    import torch

    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    from tests.opinfo.check import check
    from tests.opinfo.samples import ENTRIES

    warnings.simplefilter("ignore")
    logging.disable()
    gc.freeze()  # or each of Dynamo's collections walks the whole database
    pipe.send(list(ENTRIES))
    while True:
        try:
            name = pipe.recv()
        except EOFError:
            return
        try:
            outcome = check(name, settings)
            if torch.cuda.is_available():
                torch.cuda.synchronize()
        except Exception:
            outcome = Outcome(name, failures=[traceback.format_exc(limit=-4)])
        pipe.send(outcome)
