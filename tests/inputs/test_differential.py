"""Generated programs and changes. A restored engine must give the value of a cold start."""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st

from ray_ckpt.errors import NoSnapshot
from tests.inputs import programs
from tests.support import pods
from tests.support.scripted import Script

CHANGES_OF_EACH = 10
SEED = int(os.environ.get("DIFFERENTIAL_SEED", "1"))


class Trial:
    """One captured program, and copies of its files to change."""

    def __init__(self, program, top, static_cat):
        self.program, self.top, self.copies = program, top, 0
        self.source = program.source(static_cat)
        self.script = Script(self.source, store=top / "store")
        self.env = {program.variable(at): "one" for at in range(0, len(program.parts), 2)}
        with self.launched(self.new_files(top / "app"), self.env):
            self.value = self.script.capture("result()")

    def new_files(self, folder):
        self.copies += 1
        shutil.rmtree(folder, ignore_errors=True)
        for at in range(len(self.program.parts)):
            programs.lay_out(folder / f"d{at}", pod=self.copies)
        return folder

    @contextlib.contextmanager
    def launched(self, folder, env):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            for name, value in env.items():
                patch.setenv(name, value)
            yield

    def prepared(self, place, part, change):
        folder, env = self.new_files(self.top / place), dict(self.env)
        if change in programs.OF_VARIABLES:
            env[name := self.program.variable(part)] = "two" if change == "set" else ""
            env = {key: value for key, value in env.items() if (key, change) != (name, "unset")}
        else:
            (programs.CHANGES | programs.HARMLESS)[change](folder / f"d{part}")
        if change == "move to another pod":
            env |= pods.SECOND_POD
        return self.launched(folder, env)

    def outcome(self, place, part, change):
        note(f"{change} in d{part}, launched from {place}")
        self.new_files(self.top / "app")
        with self.prepared(place, part, change):
            try:
                restored = self.script.restore("result()")
            except NoSnapshot as miss:
                assert change not in programs.HARMLESS, f"needless miss: {miss}"
                return "miss"
        with self.prepared(place, part, change), tempfile.TemporaryDirectory() as temporary:
            command = [sys.executable, "-P", "-c", f"{self.source}\nprint(result())"]
            env = os.environ | {"TMPDIR": temporary}
            cold = subprocess.run(command, capture_output=True, text=True, env=env)
        if cold.returncode and change.startswith(("remove", "rename")):
            assert restored == self.value  # a node that simply lacks the data
            return "restored without the data"
        assert restored == cold.stdout.strip(), f"wrong value. {cold.stderr}"
        return "restored"


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "cases", [pytest.param(60, marks=pytest.mark.slow), pytest.param(2000, marks=pytest.mark.long)]
)
def test_a_restore_gives_the_value_of_a_cold_start(cases, project, tmp_path):
    static_cat = project.compile("static-cat", programs.STATIC_CAT, "-static")
    outcomes = Counter()

    @seed(SEED)
    @settings(
        max_examples=cases // CHANGES_OF_EACH,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # the failing case is small already
        suppress_health_check=list(HealthCheck),
    )
    @given(programs.programs, st.integers())
    def compare(program, salt):
        chance = random.Random(f"{program} {salt}")
        with tempfile.TemporaryDirectory(dir=tmp_path) as top:
            trial = Trial(program, Path(top), static_cat)
            outcomes[trial.outcome("elsewhere", 0, "nothing")] += 1
            for _ in range(CHANGES_OF_EACH - 1):
                part = chance.randrange(len(program.parts))
                change = chance.choice(program.changes(part, chance))
                outcomes[trial.outcome(chance.choice(["app", "elsewhere"]), part, change)] += 1

    compare()
    print(dict(outcomes))
    assert outcomes.total() >= cases
    assert min(outcomes["miss"], outcomes["restored"]) > cases / 10
