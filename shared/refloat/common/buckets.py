"""The kinds of bucket that Refloat can read and write, and the package that each needs."""

import importlib.util
from typing import Final, NamedTuple

from refloat.common.problems import Invalid


class Driver(NamedTuple):
    protocol: str
    """Its name in fsspec."""
    package: str
    extra: str
    """The extra of Refloat that installs the package."""


S3: Final = Driver("s3", "s3fs", "s3")
_GCS: Final = Driver("gs", "gcsfs", "gcs")
AZURE: Final = Driver("az", "adlfs", "azure")
_BY_SCHEME: Final = {
    **dict.fromkeys(("s3", "s3a", "minio"), S3),
    **dict.fromkeys(("gs", "gcs"), _GCS),
    **dict.fromkeys(("az", "abfs", "abfss"), AZURE),
}


def driver_for(uri: str) -> Driver | None:
    """None if `uri` is not in a bucket."""
    scheme, separator, _ = uri.partition("://")
    return _BY_SCHEME.get(scheme) if separator else None


def check_installed(uri: str) -> None:
    """Raise Invalid if `uri` is in a bucket whose driver is missing."""
    if (driver := driver_for(uri)) and importlib.util.find_spec(driver.package) is None:
        raise Invalid(
            f"{uri.partition('://')[0]}:// needs the package {driver.package}",
            f"Install Refloat with its extra: pip install 'refloat[{driver.extra}]'",
        )


def check_importable(uri: str) -> None:
    """Raise Invalid if it is certain that `uri` cannot be fetched for a task that opens it."""
    import fsspec  # It is slow to import, and most commands need only `driver_for`.

    if uri.startswith("oci://"):  # KFP would unpack the image, and the task relies on that.
        raise Invalid("Refloat cannot unpack an image", "Import from a bucket.")
    scheme, separator, rest = uri.partition("://")
    if separator and scheme not in (*_BY_SCHEME, *fsspec.available_protocols()):
        raise Invalid(f"{scheme}:// is not known", "Write s3://, gs://, az://, https:// or a path.")
    if driver_for(uri) and not rest.partition("/")[0]:
        raise Invalid("it names no bucket", f"Write {scheme}://BUCKET/PATH.")
    check_installed(uri)
