"""Files from vLLM's source distribution, which holds the tests that its wheel leaves out.

`pip download` would run vLLM's build to read the metadata. So this file also runs as a script in
a throwaway environment, where it asks pip's finder for the archive, with the user's pip settings.
"""

import hashlib
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

CACHE = Path(__file__).resolve().parents[2] / ".cache" / "vllm-sdist"


def sdist_folder(version, folder):
    """A cached copy of one folder of that release's sdist."""
    cached = CACHE / version / folder
    if cached.is_dir():
        return cached
    cached.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place, so that an interrupted run leaves nothing that looks complete.
    with tempfile.TemporaryDirectory(dir=CACHE) as name:
        scratch = Path(name)
        archive = scratch / "vllm.tar.gz"
        subprocess.run([sys.executable, "-m", "venv", scratch / "env"], check=True)
        subprocess.run([scratch / "env/bin/python", "-I", __file__, version, archive], check=True)
        prefix = f"vllm-{version}/{folder}/"
        with tarfile.open(archive) as tar:
            wanted = (member for member in tar if member.name.startswith(prefix))
            tar.extractall(scratch, wanted, filter="data")
        if not cached.is_dir():
            (scratch / prefix).rename(cached)
    return cached


def _download(version, archive):
    from pip._internal.commands import create_command

    command = create_command("download")
    options, _ = command.parse_args(["--no-binary", "vllm", "--no-cache-dir"])
    with command._build_session(options) as session:
        candidates = command._build_package_finder(options, session).find_all_candidates("vllm")
        links = [found.link for found in candidates if str(found.version) == version]
        if not links:
            sys.exit(f"pip's index has no source distribution of vllm {version}")
        link = links[0]
        response = session.get(link.url_without_fragment, headers={"Accept-Encoding": "identity"})
        response.raise_for_status()
    if link.hash and hashlib.new(link.hash_name, response.content).hexdigest() != link.hash:
        sys.exit(f"{link.filename} does not match the index's {link.hash_name}")
    Path(archive).write_bytes(response.content)


if __name__ == "__main__":
    _download(*sys.argv[1:])
