"""Apart from the pipelines, because a running component imports it."""

from pydantic import BaseModel


class Settings(BaseModel):
    depth: int
    tags: list[str]
