"""Running shell commands in the sandbox."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from offleash.sandbox.process import Sandbox, SandboxProcess

# The script is read whole first, so that it is on no command line and in no file.
_BASH = ("bash", "-c", 'eval "$(cat)"')


@dataclass(frozen=True)
class CommandResult:
    status: int | None
    output: str
    stopped: str | None = None
    """Why the command was cut short, as a sentence."""

    @property
    def succeeded(self) -> bool:
        return self.status == 0 and not self.stopped

    @property
    def report(self) -> str:
        """Return the output and any failure, as the model sees them."""
        ending = self.stopped or (f"Exit status {self.status}." if self.status else None)
        return "\n".join(filter(None, (self.output.rstrip(), ending))) or "No output."


class Shell:
    """Runs commands in one scratch folder until it is closed. Its sandbox starts with the first command."""

    def __init__(self, sandbox: Sandbox, files: Mapping[str, str] | None = None) -> None:
        self._sandbox, self._files = sandbox, dict(files or {})
        self._process: SandboxProcess | None = None
        self._closed = False

    def bash(self, script: str) -> CommandResult:
        return self.run(_BASH, stdin=script.replace("\0", ""))

    def hidden_python(self, source: str) -> CommandResult:
        """Run Python source so that no program that it starts can read that source."""
        return self.run((), python=source)

    def run(
        self,
        command: Sequence[str],
        *,
        stdin: str = "",
        python: str | None = None,
        errors: bool = True,
        most_output: int = 0,
    ) -> CommandResult:
        """Runs `command`, or the source in `python`. With `errors`, the output includes standard error."""
        if not (self._process or self._closed):
            self._process = SandboxProcess(self._sandbox, "command_runner")
        most_output = max(most_output, self._sandbox.output)
        job = {
            "command": command,
            "stdin": stdin,
            "python": python,
            "errors": errors,
            "most_output": most_output,
        }
        files, self._files = self._files, {}
        if not (reply := self._process and not self._closed and self._process.ask({**job, "files": files})):
            self.close()
            return CommandResult(None, "", "The sandbox has stopped.")
        limits = {"time": f"{self._sandbox.seconds:g} s", "output": f"{most_output:,} bytes of output"}
        return CommandResult(
            reply["status"],
            reply["output"],
            reply["stopped"] and f"Stopped after {limits[reply['stopped']]}.",
        )

    def close(self) -> None:
        self._closed = True
        if self._process:
            self._process.close()
