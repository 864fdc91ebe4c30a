"""From plain values to typed settings, with one message for what is wrong with them."""

from dataclasses import replace

from pydantic import TypeAdapter, ValidationError

from actors.engines.registry import GGUF_SERVER
from jobs.config.schema import PlanSettings, Settings
from jobs.config.values import Values, check_text, flatten, no_such_setting, set_value, values_of
from pipeline.errors import UserError, require
from pipeline.training.schedule import Schedule

VALIDATOR = TypeAdapter(Settings)
VALIDATOR.rebuild(_types_namespace={"Schedule": Schedule})  # the schema leaves it out, as it brings torch


def validate(values: Values) -> Settings:
    for key, value in flatten(values):
        require(not isinstance(value, bytes), f"{key} is binary. Write it as text.")
        check_text(key, value)
    try:
        return _spelled_out(VALIDATOR.validate_python(values))
    except ValidationError as error:
        raise UserError(explain(error)) from error


def _spelled_out(settings: Settings) -> Settings:
    """`target.engine=llamacpp` is short for serving there, with Transformers for what llama.cpp cannot do."""
    chosen = settings.target
    if chosen.engine != GGUF_SERVER.name:
        return settings
    require(
        settings.plan.serve_with in (GGUF_SERVER.name, PlanSettings().serve_with),
        f"target.engine is {chosen.engine}, and plan.serve_with is {settings.plan.serve_with}. Keep one of them.",
    )
    target = replace(
        chosen, engine="transformers", options={}, llamacpp_options=chosen.llamacpp_options | chosen.options
    )
    return replace(settings, target=target, plan=replace(settings.plan, serve_with=GGUF_SERVER.name))


def explain(error: ValidationError, prefix: str = "") -> str:
    problems = error.errors()
    # A value that may be text or a list fails as both. That it is not of the other type is no news.
    problem = problems[0]
    if problem["loc"][-1:] == ("str",) or "function-after" in str(problem["loc"][-1:]):
        problem = next((one for one in problems[:2] if not one["type"].endswith("_type")), problem)
    parts = [str(part) for part in problem["loc"] if part != "str" and "[" not in str(part)]
    key = ".".join(filter(None, [prefix, *parts]))
    if problem["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
        return no_such_setting(key)
    if problem["type"] == "missing":
        return f"{key} is missing, and has no default. Set it."
    if problem["type"] == "dataclass_type":
        return f"{key} is {problem['input']!r}, but it is a section. Set the keys under it, as {key}.KEY=VALUE."
    reason = problem["msg"].replace("Input should", "It should").removeprefix("Value error, ")
    return f"{key} is {problem['input']!r}. {reason}."


def with_values(settings: Settings, changes: Values) -> Settings:
    """Return the settings with these dotted keys changed."""
    values = values_of(settings)
    for key, value in changes.items():
        set_value(values, key, value)
    return validate(values)
