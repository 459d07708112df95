"""Converts termination signals to KeyboardInterrupt, so that clean-up code runs."""

import os
import signal
import sys
import threading

_RESEND_DELAY_SECONDS = 0.05


def install_signal_handlers() -> None:
    """Make SIGTERM and SIGHUP raise KeyboardInterrupt, unless they are ignored or handled already."""
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) == signal.SIG_DFL:  # Under nohup, SIGHUP stays ignored.
            signal.signal(signal_number, signal.default_int_handler)
    sys.unraisablehook = _resend_discarded_interrupt


def _resend_discarded_interrupt(unraisable: sys.UnraisableHookArgs) -> None:
    """Signal again if Python discarded a KeyboardInterrupt that was raised in a finalizer."""
    if unraisable.exc_type is KeyboardInterrupt:
        threading.Timer(_RESEND_DELAY_SECONDS, os.kill, (os.getpid(), signal.SIGTERM)).start()
    else:
        sys.__unraisablehook__(unraisable)
