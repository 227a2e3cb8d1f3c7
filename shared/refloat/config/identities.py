"""What somebody may do under the operator's file. It does no I/O."""

from dataclasses import dataclass
from typing import Final

from refloat.common.errors import Refused
from refloat.common.problems import quote
from refloat.common.teams import DEFAULT_PROJECT, EVERYONE, INCLUDED, Role, user_principal
from refloat.config.operator_file import OperatorConfig


@dataclass(frozen=True)
class Identity:
    """A person, an API token, or whoever has the installation's own token."""

    name: str
    groups: tuple[str, ...] = ()
    grant: tuple[str, Role] | None = None
    """An API token's project and role, which are all that it has."""
    issuer: str = ""
    """The provider that has named a person."""
    is_trusted: bool = False
    """Whether this is the installation's token, which is taken at its word as the bus is."""

    @property
    def principals(self) -> frozenset[str]:
        if self.grant:
            return frozenset([self.name])
        groups = (f"group:{each}" for each in self.groups)
        return frozenset([EVERYONE, user_principal(self.name), *groups])

    def is_known(self, config: OperatorConfig) -> bool:
        """A name from an earlier provider may be somebody else's at the present one."""
        oidc = config.auth.oidc
        return bool(self.is_trusted or self.grant or (oidc and oidc.issuer == self.issuer))

    def is_admin(self, config: OperatorConfig) -> bool:
        return self.is_trusted or bool(self.principals & config.auth.admins)

    def roles_in(self, project: str, config: OperatorConfig) -> set[Role]:
        given = set[Role]()
        if self.is_admin(config):
            given = {"admin"}
        elif project in config.projects:
            given = config.projects[project].roles_of(self.principals)
            given |= {self.grant[1]} if self.grant and self.grant[0] == project else set()
        return {each for role in given for each in INCLUDED[role]}

    def projects(self, config: OperatorConfig) -> dict[str, list[Role]]:
        found = ((name, sorted(self.roles_in(name, config))) for name in sorted(config.projects))
        return {name: roles for name, roles in found if roles}

    def usual_project(self, config: OperatorConfig) -> str | None:
        """The project of a request that names none: the default one, or their only one."""
        own = self.projects(config)
        if DEFAULT_PROJECT in own:
            return DEFAULT_PROJECT
        return next(iter(own)) if len(own) == 1 else None

    def require(self, role: Role, project: str, config: OperatorConfig) -> None:
        """Raise Refused, which for an outsider is the same whether or not the project exists."""
        if role not in (held := self.roles_in(project, config)):
            has = f"only {' and '.join(sorted(held))}" if held else "no role there"
            fix = "Ask an admin for it."
            if not held and (own := self.projects(config)):
                fix = f"Ask an admin for it, or choose one of your projects: {', '.join(own)}."
            raise Refused(
                "forbidden",
                f"this needs the role {role} in the project {quote(project)}, and {self.name} has "
                f"{has}. {fix}",
            )


INSTALLATION: Final = Identity("installation token", is_trusted=True)
