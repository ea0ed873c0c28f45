"""The flags that say how a row becomes a prompt."""

from typing import Annotated

from typer import Option

from paddle_infer.cli.flag_groups import FlagGroup
from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.template import Template
from paddle_infer.jobs.prompting import Prompting

TruncateFlag = Annotated[
    bool, Option("--truncate", help="Cut a text that is over the model's limit, rather than fail its row.")
]
_TemplateFlag = Annotated[
    str | None, Option(help='Make each prompt from the row\'s columns, as in "Label {subject}: {body}".')
]


def check_unicode_flag(flag: str, text: str | None) -> None:
    try:
        (text or "").encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{flag} is not valid Unicode at character {error.start}. Give it as UTF-8.") from None


def _prompting(
    template: _TemplateFlag = None,
    chat: Annotated[
        bool, Option("--chat", help="Put each prompt, or a row's `messages`, into the model's chat template.")
    ] = False,
    system: Annotated[str | None, Option(help="A system message for every prompt. It implies --chat.")] = None,
) -> Prompting:
    check_unicode_flag("--template", template)
    check_unicode_flag("--system", system)
    return Prompting(chat or system is not None, system, None if template is None else Template(template))


def _template_alone(template: _TemplateFlag = None) -> Prompting:
    return _prompting(template)


PROMPTING_FLAGS = FlagGroup.of(_prompting)
TEMPLATE_FLAGS = FlagGroup.of(_template_alone)
