"""Parses Bash's commands, strictly: it raises `Unreadable` where it would have to guess."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tinyflow_plugins.operators.shell_guard.syntax import (
    Assignment,
    Branches,
    Command,
    Condition,
    Element,
    Function,
    Literal,
    Loop,
    Parameter,
    Pipeline,
    Redirection,
    Script,
    SimpleCommand,
    Statement,
    Word,
)
from tinyflow_plugins.operators.shell_guard.text import CONF_SYNTAX, EMPTY, Text, Unreadable, Unsafe
from tinyflow_plugins.operators.shell_guard.words import NAME, WordReader

DECLARATIONS = ("declare", "typeset", "local", "export", "readonly")

_END_OF_WORD = r"(?=[ \t\n;&|()<>]|\\\n|\Z)"
_BLANK = re.compile(r"(?:[ \t]|\\\n)+")
_COMMENT = re.compile(r"#[^\n]*")
_OPENING = re.compile(rf"(?:if|while|until|for|select|case|function|coproc|\{{|\[\[){_END_OF_WORD}")
_CLOSING = re.compile(rf"(?:then|elif|else|fi|do|done|esac|\}}){_END_OF_WORD}|\)|;;&?|;&|\Z")
_PIPELINE_PREFIX = re.compile(rf"(?:!|time(?:[ \t]+-p)?(?:[ \t]+--)?){_END_OF_WORD}")
_PIPE = re.compile(r"\|&|\|(?!\|)")
_SEMICOLON = re.compile(r";(?![;&])")
_IN = re.compile(rf"in{_END_OF_WORD}")
_END_OF_CONDITION = re.compile(rf"\]\]{_END_OF_WORD}")
_CONDITION_OPERATOR = re.compile(r"&&|\|\||[()]|[<>](?!\()")
_REDIRECTION = re.compile(rf"(?:[0-9]+|\{{{NAME}\}})?(<<<|<<-?|<>|>>|>\||[<>]&|[<>](?!\())|(&>>?)")
_DELIMITER = re.compile(rf"""(?:'([^'\n]+)'|"([^"$`\\\n]+)"|\\([\w.-]+)|([\w.!@%+-]+)){_END_OF_WORD}""")
_CONTINUED_LINE = re.compile(r"(?:\\.|[^\\\n])*\\?", re.DOTALL)
_LINE = re.compile(r"[^\n]*")
_VARIABLE = re.compile(NAME)
_ASSIGNMENT = re.compile(rf"({NAME})(?=\[|\+?=)")
_ARRAY_ASSIGNMENT = re.compile(rf"{NAME}\+?=\(")
_FUNCTION_HEAD = re.compile(r"([\w.:-]+)[ \t]*\([ \t]*\)")
_FUNCTION_NAME = re.compile(r"([\w.:-]+)(?:[ \t]*\([ \t]*\))?")
# Bash joins continued lines before it looks for tokens. It also evaluates the subscript in `{name[subscript]}>file`.
_OBSCURE = re.compile(r"(?:[(<]|\$\w*)(?:\\\n)+[\w({\[<']|\]\}[<>]")


@dataclass
class _PendingDocument:
    redirection: Redirection
    delimiter: str
    expands: bool


def parse(source: Text) -> Script:
    """The tree of a script. Raises `Unsafe` if any conf in it is syntax."""
    parser = _Parser(source)
    try:
        script = parser.whole_script()
    except Unreadable:
        parser.check_conf_was_data(parser.at + 1)  # Conf that broke the syntax is the better explanation.
        raise
    parser.check_conf_was_data(len(source))
    return script


def parse_document(source: Text, *, expands: bool = True) -> Word:
    """A text in which Bash looks only for expansions: a here-document or a prompt."""
    parser = _Parser(source)
    word = parser.document(expands=expands)
    parser.check_conf_was_data(len(source))
    return word


class _Parser(WordReader):
    def __init__(self, source: Text) -> None:
        super().__init__(source)
        self._documents: list[_PendingDocument] = []

    def whole_script(self) -> Script:
        if CONF_SYNTAX.chars in self.chars:
            raise Unsafe("read again as shell code", self.source)
        for obscure in _OBSCURE.finditer(self.chars):
            if self.source[obscure.start() : obscure.end()].conf != obscure[0]:  # Conf passes only where it is data.
                raise Unreadable(f"the text {obscure[0]!r}")
        return self._script_until("")

    def substitution_body(self) -> Script:
        outer_documents = self._documents
        self._documents = []
        body = self._script_until(")")
        if self._documents:
            raise Unreadable("a here-document that leaves its substitution")
        self._documents = outer_documents
        return body

    def parse_apart(self, source: Text) -> Script:
        return parse(source)

    def _skip_blanks(self) -> None:
        start = self.at
        if self.take(_BLANK):
            self.data(start, self.at)
        comment = self.take(_COMMENT)
        if comment:
            self.data(comment.start() + 1, comment.end(), any_character=True)

    def _skip_lines(self) -> None:
        self._skip_blanks()
        while self.skip("\n"):
            while self._documents:
                self._read_document(self._documents.pop(0))
            self._skip_blanks()

    def _script(self) -> Script:
        """Commands, up to a word or mark that closes a block."""
        script: Script = []
        self._skip_lines()
        while not _CLOSING.match(self.chars, self.at):
            first = self._pipeline()
            script.append(first)
            while self.skip("&&") or self.skip("||"):
                self._skip_lines()
                script.append(Pipeline(self._pipeline().statements, is_certain=False))
            if self.skip("&"):
                first.is_certain = False
            elif not (self.take(_SEMICOLON) or self.sees("\n") or _CLOSING.match(self.chars, self.at)):
                raise self.unreadable()
            self._skip_lines()
        return script

    def _closing(self, *expected: str) -> str:
        found = _CLOSING.match(self.chars, self.at)
        if not found or found[0] not in expected:
            raise self.unreadable()
        self.at = found.end()
        return found[0]

    def _script_until(self, closing: str) -> Script:
        script = self._script()
        self._closing(closing)
        return script

    def _pipeline(self) -> Pipeline:
        while self.take(_PIPELINE_PREFIX):
            self._skip_blanks()
        statements = [self._statement()]
        while self.take(_PIPE):
            self._skip_lines()
            statements.append(self._statement())
        return Pipeline(statements)

    def _statement(self) -> Statement:
        command = self._compound_command()
        if command is None:
            return self._simple_statement()
        statement = Statement(command)
        self._skip_blanks()
        while self._redirection(statement):
            self._skip_blanks()
        return statement

    def _compound_command(self) -> Command | None:
        if self.skip("(("):
            return self.arithmetic()
        if self.skip("("):
            return Branches([self._script_until(")")])
        keyword = self.take(_OPENING)
        if not keyword:
            head = self.take(_FUNCTION_HEAD)
            return self._function(head) if head else None
        self._skip_blanks()
        match keyword[0]:
            case "{":
                return Branches([self._script_until("}")])
            case "[[":
                return self._condition()
            case "if":
                return self._if()
            case "case":
                return self._case()
            case "while" | "until":
                return Loop(self._script_until("do") + self._script_until("done"))
            case "for":
                return self._for()
            case "function":
                return self._function(self.take(_FUNCTION_NAME))
        raise Unreadable(repr(keyword[0]))

    def _function(self, head: re.Match[str] | None) -> Function:
        if not head:
            raise self.unreadable()
        self._skip_lines()
        return Function(head[1], self._statement())

    def _if(self) -> Branches:
        scripts = [self._script()]
        while self._closing("then", "elif", "else", "fi") != "fi":
            scripts.append(self._script())
        return Branches(scripts)

    def _case(self) -> Branches:
        branches = Branches([], [self._required_word()])
        self._skip_lines()
        if not self.take(_IN):
            raise self.unreadable()
        self._skip_lines()
        while not _CLOSING.match(self.chars, self.at):
            self.skip("(")
            branches.words.append(self._required_word())
            while self.skip("|"):
                branches.words.append(self._required_word())
            self._closing(")")
            branches.scripts.append(self._script())
            if self._closing(";;", ";&", ";;&", "esac") == "esac":
                return branches
            self._skip_lines()
        self._closing("esac")
        return branches

    def _for(self) -> Loop:
        if self.skip("(("):
            head = Pipeline([Statement(self.arithmetic())])
            return Loop([head, *self._loop_body()])
        variable = self.take(_VARIABLE)
        if not variable:
            raise self.unreadable()
        self._skip_lines()
        words = [Word([Parameter("@", quoted=True)])]
        if self.take(_IN):
            words = []
            self._skip_blanks()
            while not self.sees((";", "\n")):
                words.append(self._required_word())
        return Loop(self._loop_body(), variable[0], words)

    def _loop_body(self) -> Script:
        self._skip_blanks()
        self.take(_SEMICOLON)
        self._skip_lines()
        self._closing("do")
        return self._script_until("done")

    def _condition(self) -> Condition:
        words: list[Word] = []
        self._skip_lines()
        while not self.take(_END_OF_CONDITION):
            start = self.at
            if words and words[-1].constant == "=~":
                words.append(self._required_word(is_regex=True))
            elif self.take(_CONDITION_OPERATOR):
                words.append(Word([Literal(self.source[start : self.at])]))
            else:
                words.append(self._required_word())
            self._skip_lines()
        return Condition(words)

    def _required_word(self, *, is_regex: bool = False) -> Word:
        self._skip_blanks()
        word = self.word(is_regex=is_regex)
        if not word.parts:
            raise self.unreadable()
        self._skip_blanks()
        return word

    def _simple_statement(self) -> Statement:
        start = self.at
        command = SimpleCommand()
        statement = Statement(command)
        while self._redirection(statement) or self._assignment_or_word(command):
            self._skip_blanks()
        if self.at == start:
            raise self.unreadable()
        return statement

    def _assignment_or_word(self, command: SimpleCommand) -> bool:
        assigns = bool(_ASSIGNMENT.match(self.chars, self.at))
        if assigns and not command.words:
            command.assignments.append(self._assignment())
            return True
        declares = assigns and command.words[0].constant in DECLARATIONS
        if declares and _ARRAY_ASSIGNMENT.match(self.chars, self.at):
            array = self._assignment()
            command.declared_arrays.append(array)
            command.words.append(Word([Literal(Text.of(array.name))]))
            return True
        word = self.word()
        if word.parts:
            command.words.append(Word(word.parts, splits=not declares))
        return bool(word.parts)

    def _assignment(self) -> Assignment:
        name = self.take(_VARIABLE)
        assert name
        subscript = self.bracketed("]") if self.skip("[") else None
        appends = self.skip("+")
        if not self.skip("="):
            raise self.unreadable()
        if not self.skip("("):
            return Assignment(name[0], [Element(subscript, self.word())], appends, is_array=False)
        elements = []
        self._skip_lines()
        while not self.skip(")"):
            elements.append(self._element())
            self._skip_lines()
        if self.word().parts:
            raise Unreadable("text straight after an array")
        return Assignment(name[0], elements, appends, is_array=True)

    def _element(self) -> Element:
        if not self.skip("["):
            return Element(None, self._required_word())
        subscript = self.bracketed("]")
        if not self.skip("="):
            raise self.unreadable()
        return Element(subscript, Word(self.word().parts, splits=False))

    def _redirection(self, statement: Statement) -> bool:
        found = self.take(_REDIRECTION)
        if not found:
            return False
        redirection = Redirection(found[1] or found[2], Word([]))
        statement.redirections.append(redirection)
        if redirection.operator not in ("<<", "<<-"):
            redirection.target = self._required_word()
            return True
        self._skip_blanks()
        delimiter = self.take(_DELIMITER)
        if not delimiter:
            raise self.unreadable()
        spelling = next(filter(None, delimiter.groups()))
        self._documents.append(_PendingDocument(redirection, spelling, expands=bool(delimiter[4])))
        return True

    def _read_document(self, document: _PendingDocument) -> None:
        lines = []
        while self.at < len(self.chars):
            start = self.at
            self.take(_CONTINUED_LINE if document.expands else _LINE)
            line = self.source[start : self.at + 1]
            self.skip("\n")
            if document.redirection.operator == "<<-":
                line = line[len(line) - len(line.chars.lstrip("\t")) :]
            joined = line.chars.replace("\\\n", "").removesuffix("\n")
            if joined == document.delimiter:
                break
            if joined.startswith(document.delimiter) and ")" in joined:
                raise Unreadable("a line that may end a here-document")  # It does, inside `$(...)`.
            self.data(start, self.at, any_character=True)  # The body is parsed on its own below.
            lines.append(line)
        document.redirection.target = parse_document(EMPTY.join(lines), expands=document.expands)
