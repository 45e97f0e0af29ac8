"""The hook that runs after an import, each time in a new Python process."""

import subprocess
import sys
import zipfile

START = "from ray_ckpt.inputs.inside import after_import, log\n"


def output_of(code, folder):
    return subprocess.check_output([sys.executable, "-c", START + code], cwd=folder, text=True)


def test_callbacks_patch_a_module_before_its_importer_sees_it(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("from package.part import value")
    (tmp_path / "package/part.py").write_text("value = 1")
    code = """
after_import.call("package.part", lambda module: setattr(module, "value", module.value + 1))
after_import.call("package.part", lambda module: setattr(module, "value", module.value * 5))
import package
print(package.value, type(package.part.__loader__).__name__)
print(package.part.__spec__.loader is package.part.__loader__)
"""
    assert output_of(code, tmp_path).split() == ["10", "SourceFileLoader", "True"]


def test_it_serves_extensions_and_loaders_that_load_several_modules(tmp_path):
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as archive:
        archive.writestr("watched.py", "")
        archive.writestr("other.py", "")
    names = ["_ssl", "numpy.random._mt19937", "numpy.random.mtrand", "watched"]
    code = f"""
for name in {names}:
    after_import.call(name, lambda module: print(module.__name__))
import sys
sys.path.append("both.zip")
import ssl, numpy.random, other, watched
"""
    assert sorted(output_of(code, tmp_path).split()) == names


def test_a_callback_of_the_recorder_ends_with_the_recording(tmp_path):
    code = """
for name in ("colorsys", "wave"):
    after_import.call_while_recording(name, lambda module: print(module.__name__))
log.folder = "."
import colorsys
log.end()
import wave
"""
    assert output_of(code, tmp_path).split() == ["colorsys"]
