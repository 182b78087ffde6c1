"""`python -m tests.release.worker FOLDER TYPE...` records with the `liger_autopatch` in the current directory."""

import faulthandler
import sys
import warnings
from pathlib import Path

import transformers

import liger_autopatch
from tests.release import recording
from tests.release.record import record_type
from tests.support.interpreter import quicker_interpreter

SECONDS_A_TYPE = 900


def main(folder, model_types):
    if Path(liger_autopatch.__file__).resolve().parents[1] != Path.cwd():
        sys.exit(f"the package came from {liger_autopatch.__file__}, not from {Path.cwd()}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    faulthandler.enable()
    for count, model_type in enumerate(model_types, 1):
        print(f"[{count}/{len(model_types)}] {model_type}", file=sys.stderr, flush=True)
        marker = folder / f"{model_type}.started"
        marker.touch()
        faulthandler.dump_traceback_later(SECONDS_A_TYPE, exit=True)
        with quicker_interpreter():
            recording.write(folder, model_type, record_type(model_type))
        marker.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
