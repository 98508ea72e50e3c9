"""The interactive terminal chat of `ropewalk run`."""

from collections.abc import Iterator
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from ropewalk.cli.generation import ContentPart, GenerationOptions, StreamPrinter, build_user_message, load_image_part
from ropewalk.cli.terminal import print_stderr
from ropewalk.engine.model import Model
from ropewalk.errors import ContextLengthError, Error

_KEY_HELP = "Ctrl-C stops a reply, Alt-Enter adds a line, /clear resets the chat, and Ctrl-D or /exit quits."
_IMAGE_HELP = "/image FILE attaches an image to the next message."

type Conversation = list[dict[str, Any]]


def run_chat(
    model: Model, initial_messages: Conversation, options: GenerationOptions, images: list[ContentPart]
) -> None:
    """Chat until the user quits. `initial_messages` survive /clear, and `images` are attached to the first message."""
    help_text = f"{_KEY_HELP}\n{_IMAGE_HELP}" if model.info.sees else _KEY_HELP
    print_stderr(f"{model.info.name} ({model.info.device})\n{help_text}")
    conversation = initial_messages
    for text in _read_user_inputs():
        match text.strip():
            case "":
                pass
            case "/exit":
                return
            case "/help":
                print_stderr(help_text)
            case "/clear":
                conversation = initial_messages
                images = []
                print_stderr("The conversation is cleared.")
            case command if command.split()[0] == "/image" and not model.info.sees:
                print_stderr(f"{model.info.name} does not accept images.")
            case "/image":
                print_stderr("Usage: /image FILE")
            case command if command.split()[0] == "/image":
                try:
                    images = [*images, load_image_part(command.removeprefix("/image").strip(" '\""))]
                except Error as error:
                    print_stderr(f"error: {error}")
            case _:
                messages = [*conversation, build_user_message(text, images)]
                if reply_text := _stream_reply(model, messages, options):  # a message without a reply is discarded
                    conversation = [*messages, {"role": "assistant", "content": reply_text}]
                    images = []


def _stream_reply(model: Model, messages: Conversation, options: GenerationOptions) -> str:
    """Print the reply to `messages` and return its text, which is partial or empty after Ctrl-C or an error."""
    printer = StreamPrinter(model.info.context, options)
    try:
        printer.print_stream(model.chat(messages, stream=True, **options.to_keywords()))
    except KeyboardInterrupt:
        print_stderr("Stopped.")
    except ContextLengthError as error:
        print_stderr(f"error: {error}\nEarlier messages count too: /clear removes them.")
    except Error as error:
        print_stderr(f"error: {error}")
    return printer.text


def _read_user_inputs() -> Iterator[str]:
    """Yield each input until Ctrl-D. With bracketed paste, newlines in pasted text do not submit it."""
    key_bindings = KeyBindings()
    key_bindings.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    output = create_output(always_prefer_tty=True)
    session: PromptSession[str] = PromptSession(">>> ", key_bindings=key_bindings, output=output)
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:  # discards the current line
            continue
        except EOFError:
            return
