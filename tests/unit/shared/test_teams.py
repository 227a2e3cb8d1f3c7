"""What the operator's file says of projects and roles, and what that lets somebody do."""

import pytest

from refloat.common.errors import Refused
from refloat.config.identities import Identity
from refloat.config.operator_file import read_config
from refloat.config.settings import load_settings


def config_of(folder, text):
    (folder / "config.yaml").write_text(text)
    return read_config(folder / "config.yaml")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("projects: {Vision: {}}", "cannot name a project"),
        ("projects: {a: {}, b: {namespace: a}}", "the project a has the namespace a too"),
        ("projects: {a: {processes: true}, b: {processes: true}}", "cannot be kept apart"),
        ("projects: {a: {roles: {runners: ['*']}}}", "runner"),
        ("projects: {a: {roles: {runner: [vision]}}}", "Write user:NAME or group:NAME"),
        ("projects: {a: {roles: {runner: ['token:ci']}}}", "the role that it was created with"),
        ("projects: {a: {buckets: ['s3://raw/*']}}", "is not a bucket"),
        ("projects: {default: {namespace: a}}", "REFLOAT_NAMESPACE"),
        ("projects: {a: {}}\nallow: {namespaces: [a]}", "could use the namespace of a"),
        ("projects: {a: {}}\nallow: {namespaces: ['*']}", "could use the namespace of a"),
        ("auth: {admins: ['*']}", "everyone who can sign in would be an admin"),
        ("auth: {oidc: {issuer: 'http://id.example', client_id: a}}", "not an https:// URL"),
        ("auth: {oidc: {issuer: 'https://id.example'}}", "client_id"),
        ("auth: {oidc: {issuer: 'https://a', client_id: a, client_secret: b}}", "OIDC_SECRET"),
    ],
)
def test_a_mistake_is_refused_with_its_place(tmp_path, text, said):
    with pytest.raises(Refused, match=r"config\.yaml") as caught:
        config_of(tmp_path, text)
    assert said in caught.value.message


ROLES = """
auth: {admins: [group:platform]}
projects:
  a: {roles: {viewer: ["*"], runner: [One@Example.com, user:Sub], approver: [group:leads]}}
"""


@pytest.mark.parametrize(
    ("who", "roles"),
    [
        (Identity("anybody"), "viewer"),
        (Identity("one@example.com"), "runner viewer"),
        (Identity("Sub"), "runner viewer"),
        (Identity("sub"), "viewer"),
        (Identity("group:leads"), "viewer"),
        (Identity("two", ("leads",)), "approver viewer"),
        (Identity("two", ("platform",)), "admin approver runner viewer"),
        (Identity("token:ci", grant=("a", "approver")), "approver viewer"),
        (Identity("token:ci", grant=("default", "admin")), ""),
    ],
)
def test_who_has_which_roles(tmp_path, who, roles):
    assert sorted(who.roles_in("a", config_of(tmp_path, ROLES))) == roles.split()


@pytest.mark.parametrize(
    ("text", "project", "is_direct"),
    [
        ("{}", "default", True),
        ("projects: {a: {direct: true}}", "default", False),
        ("projects: {a: {direct: true}}", "a", True),
        ("projects: {a: {}}", "a", False),
    ],
)
def test_among_several_projects_the_direct_route_needs_leave(tmp_path, text, project, is_direct):
    settings = config_of(tmp_path, text).of(project).for_pods(load_settings(direct_image="image"))
    assert bool(settings.direct_image) == is_direct
