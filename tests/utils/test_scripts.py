"""Finding a text's script and its words."""

import sys
import unicodedata

import pytest

from seqmill.utils import scripts
from seqmill.utils.errors import InputError
from seqmill.utils.scripts import main_script, split_words, split_words_or_characters


@pytest.mark.parametrize(
    ("text", "script", "words"),
    [
        ("Don't stop, Tom_2!", "Latin", "don t stop tom_2"),
        ("STRASSE Straße İzmir Ｂ２ co\xadop", "Latin", "strasse strasse izmir b2 coop"),
        ("熊猫吃什么？iPhone很好", "Han", "熊猫 吃 什么 iphone 很好"),
        ("パンダがかぎを見る。", "Japanese", "パンダ が かぎ を 見る"),
        ("한국어 문장을 본다.", "Hangul", "한국어 문장을 본다"),
        ("ฉันกินข้าวที่บ้าน", "Thai", "ฉัน กิน ข้าว ที่ บ้าน"),
        ("केला मीठा है।", "Devanagari", "केला मीठा है"),
        ("\u200fكَتَبَ الولد، درسه", "Arabic", "كَتَبَ الولد درسه"),
        ("ሰላም፡ለዓለም።", "Ethiopic", "ሰላም ለዓለም"),
        ("Мой брат нашёл.", "Cyrillic", "мой брат нашёл"),
        ("ΟΔΟΣ οδος οδός", "Greek", "οδοσ οδοσ οδόσ"),
        ("தமிழ் மொழி", "Other", "தமிழ் மொழி"),
        ("?! …", "Latin", ""),
    ],
)
def test_a_text_has_one_script_and_the_same_words_in_any_form(text, script, words):
    assert main_script([text]) == script
    for form in ("NFC", "NFD"):
        assert split_words(unicodedata.normalize(form, text)) == words.split()


def test_without_icu_only_dictionary_words_are_refused(monkeypatch):
    scripts._word_breaker.cache_clear()
    monkeypatch.setitem(sys.modules, "icu4py.breakers", None)
    assert split_words("Мой брат") == ["мой", "брат"]
    assert split_words_or_characters("a猫を ที่นี่") == ["a", "猫", "を", "ที่", "นี่"]
    with pytest.raises(InputError, match="pip install icu4py"):
        split_words("熊猫")
