"""Keeps what `refloat login` has obtained, in a file of the home that only its owner can read."""

from pathlib import Path

from refloat.common.errors import Refused
from refloat.common.model import Model
from refloat.config.embedded_endpoint import write_private
from refloat.config.home import make_private


class Login(Model):
    url: str
    token: str
    project: str | None = None


def login_file(home: Path) -> Path:
    return home / "gateway" / "login.json"


def read_login(home: Path) -> Login | None:
    """A file that cannot be read is refused, or a run for the team would start on the laptop."""
    try:
        return Login.model_validate_json(login_file(home).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError):
        fix = "Run `refloat login URL` again, or `refloat logout`."
        raise Refused("invalid", f"cannot read {login_file(home)}. {fix}") from None


def write_login(home: Path, login: Login) -> None:
    make_private(home)
    try:
        login_file(home).parent.mkdir(mode=0o700, exist_ok=True)
        write_private(login_file(home), login.model_dump_json())
    except OSError as error:
        message = f"cannot write {login_file(home)}: {error.strerror}. Check REFLOAT_HOME."
        raise Refused("invalid", message) from None
