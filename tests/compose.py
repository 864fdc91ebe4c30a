"""Replay the Dockerfile and Compose's services without Docker. A folder stands for the containers' root."""

import json
import re
import shlex
import shutil
import zipfile
from importlib.metadata import distribution

from actors.engines.process import free_port
from tests import runs
from tests.environments import Environment, call

CONTAINER_PATH = re.compile(r"(?<![\w/.-])(?=/(opt/blockdraft|cache|run/ray|workspace)\b)")
NCCL = "nvidia-nccl-cu13"
TORCHS_NCCL, IMAGES_NCCL = "2.29.7", "2.30.7"
NOT_IN_THE_BASE = ("hydra-core", "hjson")  # one that we require, and one that DeepSpeed does


def services(clone, **variables):
    """What Compose makes of the file, for a user in the clone's top folder who has set these variables."""
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    assert shutil.which(compose[0]), "This test needs Docker Compose, though no Docker engine."
    arguments = ("-f", "docker/compose.yaml", "--profile=manual", "config", "--format=json")
    result = call(*compose, *arguments, cwd=clone, env=runs.user_environment(PWD=str(clone), **variables))
    return json.loads(result.stdout)["services"]


def context(clone):
    """The files that .dockerignore lets through. The last pattern that matches one, or a folder above it, decides."""
    rules = []
    for line in (clone / ".dockerignore").read_text().splitlines():
        pattern = re.escape(line.removeprefix("!")).replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
        rules.append((re.compile(f"{pattern}(/.+)?"), line.startswith("!")))
    files = [file.relative_to(clone) for file in clone.rglob("*") if file.is_file()]
    return [file for file in files if [True, *(kept for rule, kept in rules if rule.fullmatch(str(file)))][-1]]


def write_wheel(folder, name, version, files):
    info = f"{name.replace('-', '_')}-{version}"
    bare = {
        f"{info}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{info}-py3-none-any.whl", "w") as wheel:
        for path, content in {**bare, **files}.items():
            wheel.writestr(path, content)


def base_image(folder):
    """As in SGLang's image, torch pins one NCCL, and another is installed. Both are empty here."""
    environment = Environment(folder, without=(*NOT_IN_THE_BASE, NCCL))
    (index := folder / "index").mkdir()
    environment.variables["PIP_FIND_LINKS"] = str(index)
    for found in map(distribution, NOT_IN_THE_BASE):
        files = [file for file in found.files if file.parts[0] != ".." and file.suffix != ".pyc"]
        write_wheel(index, found.name, found.version, {str(file): file.read_binary() for file in files})
    for version in (TORCHS_NCCL, IMAGES_NCCL):
        write_wheel(index, NCCL, version, {})
    shutil.unpack_archive(*index.glob(f"*-{IMAGES_NCCL}-*"), environment.packages, "zip")

    (link,) = environment.links.glob("torch-*.dist-info")
    own = shutil.copytree(link, environment.packages / link.name)
    link.unlink()
    metadata = re.sub(f"Requires-Dist: {NCCL}.*\n", "", (own / "METADATA").read_text())
    pin = f"Requires-Dist: {NCCL}=={TORCHS_NCCL}\n"
    (own / "METADATA").write_text(metadata.replace("Requires-Dist:", f"{pin}Requires-Dist:", 1))
    return environment


class Image:
    def __init__(self, root, base, clone):
        self.root = root
        self.token = root / "run/ray/token"
        self.port = free_port()
        self.variables = dict(base.variables)
        self.entrypoint = []
        steps = (clone / "docker" / "Dockerfile").read_text().replace("\\\n", "")
        for instruction, rest in re.findall(r"^([A-Z]+) (.+)", self.placed(steps), re.MULTILINE):
            if instruction == "COPY":
                source, destination = rest.split()
                assert source == "."
                for file in context(clone):
                    (root / destination / file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(clone / file, root / destination / file)
            elif instruction == "RUN":
                base.call("sh", "-c", rest, **self.variables)
            elif instruction == "ENV":
                self.variables.update(word.split("=", 1) for word in shlex.split(rest))
            elif instruction == "ENTRYPOINT":
                self.entrypoint = json.loads(rest)
            else:
                assert instruction in ("FROM", "WORKDIR")

    def placed(self, text):
        return CONTAINER_PATH.sub(str(self.root), text)

    def mount(self, service):
        """Links stand for mounts. What a container sees under the host's own path needs none."""
        for volume in service["volumes"]:
            target = self.root / self.placed(volume["target"])
            if volume["type"] == "volume":
                target.mkdir(parents=True)
            elif target.is_relative_to(self.root):
                shutil.rmtree(target)
                target.symlink_to(volume["source"])

    def command(self, service, *arguments):
        """Return what `docker compose run SERVICE ARGUMENTS` starts. The head's port is a free one, on loopback."""
        own = {name: self.placed(value) for name, value in service["environment"].items() if value is not None}
        dashboard = {"DASHBOARD_HOST": "127.0.0.1", "DASHBOARD_PORT": self.port}
        variables = {**self.variables, "HOME": self.root, "RAY_AUTH_TOKEN_PATH": self.token, **own, **dashboard}
        start = ["env", "-i", "-C", service["working_dir"], *(f"{name}={value}" for name, value in variables.items())]
        return [*start, *map(self.placed, service.get("entrypoint") or self.entrypoint), *arguments]
