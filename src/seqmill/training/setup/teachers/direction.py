"""Refusing a teacher or a text of the wrong side, before a corpus of nonsense is written."""

from collections.abc import Iterable, Mapping
from itertools import islice

from seqmill.data.corpus import Corpus, read_options
from seqmill.data.references import PairCorpus
from seqmill.data.translated import OneSide
from seqmill.decode.languages import language_of_tag
from seqmill.metrics.text import Chrf
from seqmill.recipe.pairs import PairDataSection
from seqmill.recipe.shareable import code_in
from seqmill.training.setup.teachers.teacher import Translator
from seqmill.utils.errors import InputError
from seqmill.utils.files import fingerprint, user_path
from seqmill.utils.messages import counted, log

_TRIAL_PAIRS = 16
_ROWS_SEARCHED = 1000
_LONGEST_PAIR = 1000  # In characters.
# The wrong way round must gain this much chrF, as a difference and as a ratio. Unrelated languages
# of one script share up to 20, and a teacher of a thousand pairs may itself have less than 15.
_LEAST_LEAD = 5
_LEAST_RATIO = 1.5
# A text is of the other side if this many of its character trigrams stand on that side alone,
_FEWEST_TRIGRAMS = 80
_LEAST_SHARE = 0.25  # if they are this share of all, which the Latin words in Chinese are not,
_LEAST_FACTOR = 4  # and if they are this many times those that stand on its own side alone.
_SPELLING_PAIRS = 200
_METHODS = {"source": "distillation", "target": "back-translation"}


def check_direction(
    translator: Translator, given: OneSide, data: PairDataSection, name: str
) -> None:
    """Raise if names or the recipe's real pairs show that a teacher cannot read the corpus `name`.

    Nothing is refused unless the teacher or the text is known to be of the other side.
    """
    _check_language_is_chosen(translator)
    corpora = _real_pairs(data, name)
    if not data.strict:
        return
    other = "source" if given.side == "target" else "target"
    if corpora and all(_is_spelt_like_other_side(given, x) for x in corpora):
        raise InputError(
            f"{given.key}: {given.parts[0][0]} is given as {given.side}s, but is spelt like the "
            f"{other}s of {corpora[0].parts[0][0]}; {_METHODS[given.side]} takes text in the "
            f"language of the {given.side}s, and data.strict=false uses this text all the same"
        )
    if evidence := _by_names(translator, given) or _by_trials(translator, given, corpora):
        raise InputError(
            f"{given.key}.translate_with: {translator.teacher.name} translates the wrong way: "
            f"{evidence}. The corpus has {given.side}s, so {_METHODS[given.side]} needs a model "
            f"from {given.side}s to {other}s; data.strict=false uses this one all the same"
        )


def digest_of_trial(data: PairDataSection, name: str) -> str:
    """Return a hash of what, beside the teacher and its text, decides `check_direction`."""
    pairs = [_short_pairs(corpus, _SPELLING_PAIRS) for corpus in _real_pairs(data, name)]
    return fingerprint(data.strict, pairs)


def _check_language_is_chosen(translator: Translator) -> None:
    """Raise if the teacher has several languages on one side, and no option chooses among them."""
    for directions in translator.predictor.directions[:1]:
        for languages in directions:
            for option, example in next(iter(languages.values())).items():
                if not translator.options.is_given(option):
                    key = translator.teacher.key
                    raise InputError(
                        f"{key}.search.{option} is missing, by which {translator.teacher.name} "
                        f"chooses a language, such as '{example}'"
                    )


def _is_spelt_like_other_side(given: OneSide, corpus: Corpus) -> bool:
    """Return whether some texts are in the language of the real pairs' side that they lack."""
    pairs = _short_pairs(corpus, _SPELLING_PAIRS)
    sides = [_trigrams(pair[side] for pair in pairs) for side in (0, 1)]
    size = min(map(len, sides))  # The longer side would otherwise have more of any text's.
    own, other = (set(x[:size]) for x in (sides if given.side == "source" else sides[::-1]))
    texts = (row.cells[0][:_LONGEST_PAIR] for row in islice(given, _SPELLING_PAIRS))
    trigrams = _trigrams(texts)
    only_other = sum(x in other and x not in own for x in trigrams)
    only_own = sum(x in own and x not in other for x in trigrams)
    needed = max(_FEWEST_TRIGRAMS, _LEAST_SHARE * len(trigrams), _LEAST_FACTOR * only_own)
    return only_other >= needed


def _trigrams(texts: Iterable[str]) -> list[str]:
    """Return every run of three characters in some texts, in lower case."""
    text = " ".join(texts).casefold()
    return [text[start : start + 3] for start in range(len(text) - 2)]


def _by_names(translator: Translator, given: OneSide) -> str | None:
    """Say so if the texts' file or column is named for a language that the teacher only writes."""
    reads, writes = _languages(translator)
    path, column = given.parts[0][0], str(given.columns[given.side])
    named = set(column.split(".") if column else path.name.split(".")[1:])
    if not reads or named & reads or not named & writes:
        return None
    return (
        f"it reads {', '.join(sorted(reads))}, and {path} is named for {min(named & writes)}, "
        "which it writes"
    )


def _languages(translator: Translator) -> tuple[set[str], set[str]]:
    """Return the codes of what a teacher reads and writes under its options, as far as is known."""
    options = translator.options.model_dump()

    def chosen(languages: Mapping[str | None, Mapping[str, str]]) -> set[str]:
        """Return the codes of those languages that the options choose, or that need no choosing."""
        names = (x for x, needs in languages.items() if x and needs.items() <= options.items())
        return {language_of_tag(name) or code_in(name) or name for name in names}

    for sources, targets in translator.predictor.directions:
        if chosen(sources) and chosen(targets):
            return chosen(sources), chosen(targets)
    record = translator.teacher.records[0]
    if record is None:
        return set(), set()
    return set(record.languages.source), set(record.languages.target)


def _by_trials(translator: Translator, given: OneSide, corpora: list[Corpus]) -> str | None:
    """Say so if the teacher is the wrong way round for every corpus, whose languages may differ."""
    findings = []
    for corpus in corpora:
        findings.append(_by_trial(translator, given, corpus))
        if not findings[-1]:
            return None
    return next(iter(findings), None)


def _by_trial(translator: Translator, given: OneSide, corpus: Corpus) -> str | None:
    """Translate a few real pairs in both directions, and say so if the wrong one is far better."""
    pairs = _short_pairs(corpus, _TRIAL_PAIRS)
    if not pairs:
        return None
    sources, targets = zip(*pairs, strict=True)
    texts, references = (sources, targets) if given.side == "source" else (targets, sources)
    right, wrong = _chrf(translator, texts, references), _chrf(translator, references, texts)
    score = f"chrF {right:.0f} on {counted(len(pairs), 'pair')} of {corpus.parts[0][0]}"
    if wrong >= max(right + _LEAST_LEAD, right * _LEAST_RATIO):
        return f"it has {score}, and {wrong:.0f} the other way round"
    log.info(f"{given.key}: the teacher has {score}")
    return None


def _short_pairs(corpus: Corpus, count: int) -> list[tuple[str, ...]]:
    """Return the first few pairs of a corpus that have text on both sides and are not long."""
    pairs = (row.cells[:2] for row in islice(corpus, _ROWS_SEARCHED))
    usable = (x for x in pairs if all(map(str.strip, x)) and sum(map(len, x)) <= _LONGEST_PAIR)
    return list(islice(usable, count))


def _chrf(translator: Translator, texts: tuple[str, ...], references: tuple[str, ...]) -> float:
    """Return the chrF of a teacher's translations of some texts, a faulty one counting as empty."""
    metric = Chrf(None)
    outputs = ["" if each.fault else each.text for each in translator.translate(texts)]
    metric.add(outputs, [[reference] for reference in references])
    return float(metric.result().score)


def _real_pairs(data: PairDataSection, name: str) -> list[Corpus]:
    """Return the corpora of real pairs whose language tags are those of the corpus `name`.

    They are those of training, or if it has none, those of validation. The files of all are sought,
    so that a mistyped name is refused before hours of translating.
    """
    own = data.members("train")[name]
    alike: dict[str, list[Corpus]] = {"train": [], "valid": []}
    for split, corpora in alike.items():
        for member_name, member in data.members(split).items():
            files = getattr(member, split)
            is_translated = split == "train" and member_name in data.translated()
            is_binarised = files.path and user_path(files.path).is_dir()
            if files.given and not is_translated and not is_binarised:
                columns = member.columns.model_dump()
                corpus = PairCorpus.find(f"data.{split}", files, columns, read_options(member))
                if (member.source_tag, member.target_tag) == (own.source_tag, own.target_tag):
                    corpora.append(corpus)
    return alike["train"] or alike["valid"]
