"""A job's output is what a terminal would show."""

import re

from nightdesk.daemon.protocol.frames import Output, Write

SHOWN = {
    "10%\r50%\r100%\n": "100%\n",
    "abcdef\rXY\n": "XYcdef\n",
    "one\r\ntwo\r\r\n": "one\ntwo\n",
    "done\r": "done",
    "|\b/\b-\bok\n": "ok\n",
    "N\bNA\bA_\bx\n": "NAx\n",
    "\x1b[1;31mred\x1b[0m \x1b[38:2::1:2:3mtrue\x1b(B\x1b[m\x07\n": "red true\n",
    "a long line\r\x1b[Kshort\n": "short\n",
    "a long line\x1b[2K\x1b[1Gshort\n": "short\n",
    "wide line\r         \rok\n": "ok\n",
    "a 1\nb 1\n\x1b[2Aa 2\n\x1b[2Kb 2\n": "a 2\nb 2\n",
    "keep\nx\ny\n\x1b[2F\x1b[Jz\n": "keep\nz\n",
    "a\x1b[3Cb\x1b[2Dc\n": "a  cb\n",
    "at \x1b7wait\x1b8done\n": "at done\n",
    "\x1b]0;title\x07\x1b]8;;http://docs.invalid\x1b\\link\x1b]8;;\x1b\\\n": "link\n",
    "\x1b]0;never ended\nnext\n": "\nnext\n",
    "old\n\x1b[H\x1b[2Jnew\n": "new\n",
    "before\n\x1b[?1049h\x1b[Hmenu\x1b[?1049lafter\n": "before\nafter\n",
    "\x1b[?25l筆記筆記\rab\x1b[?25h\n": "ab記筆記\n",
    "\x1b[32m+\x1b[m\ttabs and spaces  \n": "+\ttabs and spaces  \n",
    "cut \x1b[3": "cut ",
}


def printed(machine, text):
    machine.ok("rm -f text")
    machine.ok(Write("text", text))
    return machine.submit("cat text")


def test_each_control_does_what_it_does_on_a_terminal(machine):
    assert {text: machine.result(printed(machine, text)).output for text in SHOWN} == SHOWN


def test_a_warning_between_two_progress_bars_is_shown(machine):
    bar = "".join(f"\r\x1b[32m{n / 10:5}% {'█' * (n // 25):40}|\x1b[0m" for n in range(1001)) + "\n"
    job = printed(machine, f"{bar}WARNING: the checksum differs\n{bar}")
    result, full = machine.result(job), f"100.0% {'█' * 40}|\n"
    assert (result.output, result.truncated) == (f"{full}WARNING: the checksum differs\n{full}", False)
    assert machine.ok(Output(job.job, 0)) == machine.ok(Output(job.job)) == result.output


def test_pages_of_redrawn_output_join_up(machine):
    job = printed(machine, "".join(f"wait\r\x1b[K\x1b[1mé{n}\x1b[0m\n" for n in range(9000)))
    seen, offset, _ = re.split(r"\n\[\d+ bytes left out.* offset (\d+)\.\]\n", machine.result(job).output)
    while offset:
        page, *rest = re.split(r"\n\[\d+ more bytes.* offset (\d+)\.\]$", machine.ok(Output(job.job, int(offset))))
        seen, offset = seen + page, rest and rest[0]
    assert seen == "".join(f"é{n}\n" for n in range(9000))


def test_following_a_running_job_misses_nothing_of_a_line_that_is_redrawn(machine):
    job = machine.submit(r"printf 'one\n\rloading 10%%'; until [ -e go ]; do sleep 0.05; done; printf '\r\033[Kfailed'")
    machine.until_printed(job, "10%")
    offset = int(re.search(r"offset (\d+)", machine.ok(Output(job.job)))[1])
    machine.ok("touch go")
    machine.result(job)
    assert machine.ok(Output(job.job, offset)) == "failed"


def test_cursor_moves_cannot_blow_up_the_output(machine):
    job = printed(machine, "\x1b[999999999Cx\x1b[999999999B\x1b[99999;99999Hy\x1b[9999@\n" * 5000 + "end")
    assert machine.result(job).output.endswith("end")
    assert int(re.search(r"only (\d+) bytes", machine.ok(Output(job.job, 2**40)))[1]) < 2**20
