"""Templates that would run or grow without end, and real ones on long chats."""

import json
import tracemalloc

import jinja2.ext
import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ovserve.chat import meter
from ovserve.chat.sandbox import SandboxedTemplate
from ovserve.errors import ModelError, RequestError
from tests.support.models import qwen_template, user

BIG = "{% set big = 'a' * 1000000 %}"


def doubled(start, step, then=""):
    loop = f"{{% for _ in range(60) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}{then}"


RUNAWAYS = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
    "{% for a in range(99999) %}{% for b in range(99999) %}"
    + "{{ '' if a else a }}" * 200
    + "{% endfor %}{% endfor %}",
    "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(60) }}",
    "{% macro m() %}{{ m(varargs, varargs) if varargs == varargs }}{% endmacro %}{{ m() }}",
    "{% for a in [60] recursive %}{{ loop([a - 1, a - 1]) if a }}{% endfor %}",
    BIG + "{% macro m(s) %}{{ m(s[1:]) }}{% endmacro %}{{ m(big) }}",
    BIG + "{% for a in range(9999) %}{{ big }}{% endfor %}",
    BIG + "{% set x %}{% for a in range(9999) %}{{ big }}{% endfor %}{% endset %}",
    BIG
    + "{% set n = namespace(x=0) %}{% for a in range(9999) %}{% set n.x = namespace(x=n.x, y=big ~ a) %}{% endfor %}",
    doubled("'a'", "n.x + n.x"),
    doubled("'a'", "n.x ~ n.x"),
    doubled("[1]", "n.x + n.x"),
    doubled("[]", "[n.x, n.x]", "{{ n.x }}"),
    doubled("()", "(n.x, n.x)", "{{ {n.x: 1} }}"),
    doubled("{}", "dict(a=n.x, b=n.x)", "{{ n.x | tojson }}"),
    doubled("'\\\\'", "n.x | tojson"),
    doubled("3", "n.x * n.x"),
    *(
        BIG + f"{{{{ {expression} }}}}"
        for expression in (
            *("'a' * 10**10", "10**10 * [0]", "9 ** (9 ** 9)", "'a' | center(10**10)", "'a'.ljust(10**10)"),
            *("'a\nb' | indent(10**10)", "('\n' * 9999) | indent(big)", "'\t'.expandtabs(2 * 10**9)"),
            *("range(9999) | join(big)", "big.join(range(9999) | map('string'))", "big | join(big)", "big.join(big)"),
            *("big | replace('a', big)", "big.replace('', big)", "big | replace(new=big, old='a')"),
            *(
                "big.translate({97: big})",
                "'%2000000000d' % 1",
                "'%*d' % (2 * 10**9, 1)",
                "'%.2000000000f' | format(1)",
            ),
            *("'%(a)2000000000s' % {'a': 1}", "'{:a>2000000000}'.format(1)", "'{:{}}'.format(1, '2000000000')"),
            *("('{0}' * 9999).format(big)", "[1] | batch(10**9, 0) | list", "[1] | slice(10**9) | list"),
            *("1 | round(-10**9)", "(1).to_bytes(10**10, 'big')", "[[1]] | tojson(indent=10**10)"),
            *("range(9999) | list | tojson(separators=(big, big))", "range(9999) | map('center', 10**6) | list"),
            *(
                "([[0] * 500] * 1900) | sum(start=[])",
                "(big * 9).strip('b' * 999999 + 'a')",
                "big | wordwrap(1, wrapstring=big)",
            ),
            *("(big * 9) | list", "strftime_now('%999Y' * 999999)", "([big] * 9999) | string", "cycler(*(big * 9))"),
        )
    ),
]


@pytest.mark.parametrize("source", RUNAWAYS, ids=lambda source: source.removeprefix(BIG)[:70])
def test_a_template_that_runs_away_is_stopped(source, monkeypatch):
    monkeypatch.setattr(meter, "_LEAST_SECONDS", 0.1)
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="template was stopped, as it "):
            SandboxedTemplate(source, {}).render({"messages": user("Hi")})
        assert tracemalloc.get_traced_memory()[1] < 48 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("source", ["{{ 1 / 0 }}", "{{ range(10**9) }}", "{{ lipsum(10**9) }}", "{{ '{0}'.format() }}"])
def test_a_mistake_in_a_template_fails_the_request(source):
    with pytest.raises(RequestError, match="refused the messages"):
        SandboxedTemplate(source, {}).render({})


@pytest.mark.parametrize(
    "source", ["a" * 300_000, "{{ " + "(" * 5000 + " }}", "{% for a in b %}" * 30 + "{% endfor %}" * 30]
)
def test_a_template_that_cant_be_compiled_fails_the_model(source):
    with pytest.raises(ModelError, match="chat template"):
        SandboxedTemplate(source, {})


def plainly(source, variables):
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, ensure_ascii=False, **options)
    return environment.from_string(source).render(variables)


def long_chat(count):
    call = {"function": {"name": "f", "arguments": {"path": "é" * 50, "lines": [1, 2]}}}
    turns = [
        *user("A question. " * 20),
        {"role": "assistant", "content": "<think>Hm.</think> So.", "tool_calls": [call]},
        {"role": "tool", "content": "A result\n" * 50},
        {"role": "assistant", "content": "An answer."},
    ]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}}]
    return {
        "messages": json.loads(json.dumps(turns * (count // 4))),
        "tools": tools * 100,
        "add_generation_prompt": True,
    }


GATHERING = """{% set n = namespace(text='', kept=[]) %}
{% for m in messages %}{% set n.text = n.text + m.role ~ ': ' ~ m.content[:20] %}
{% set n.kept = n.kept + [m] %}{% endfor %}
{{ n.text }}{{ n.kept | selectattr('role', 'eq', 'user') | map(attribute='content') | join('\n') | indent(2) }}
{{ tools | tojson(indent=4) }}{{ n.text.replace('user', 'human').split('tool') | length }}"""
EVERYDAY = """{% for k, v in {'b': 1, 'a': (2, 3)} | dictsort %}{{ '%s=%5s' % (k, v) }}
{{ loop.cycle('x', 'y') }}{% endfor %}
{% macro m(a) %}{{ a }}{{ varargs }}{{ kwargs }}{{ caller() if caller }}{% endmacro %}{{ m(*[1, 2], b=2 ** 3) }}
{% call m(0) %}in{% endcall %}{% filter upper | trim %} a {% endfilter %}{% set x | title %}b c{% endset %}{{ x }}
{{ '{} {a:>4}'.format(1, a=2) }}{{ '-' * 3 }}{{ (7 % 2) is odd }}{{ ', '.join(['a', 'b']) }}{{ none }}{{ missing }}
{{ ('<' | safe) + '<' }}{{ [3, 1] | sort | batch(1) | list }}{{ 1 + 2 + 0.5 }}
{{ {'items': 1}.items() | list }}{{ 'a' ~ 1 }}"""


@pytest.mark.parametrize("source", [None, GATHERING, EVERYDAY], ids=["qwen", "gathering", "everyday"])
def test_ten_thousand_messages_render_as_in_plain_jinja(source):
    source, chat = source or qwen_template().read_text(encoding="utf-8"), long_chat(10_000)
    assert SandboxedTemplate(source, {}).render(chat) == plainly(source, chat)
