import csv
import io
from html.parser import HTMLParser

import pytest

from fedct.reports.page import Marked, Picture, Section, Table, html_page
from fedct.reports.spreadsheet import csv_file


def test_markup_stays_text_wherever_it_stands():
    name = '"><script>alert(1)</script>{{ 7 * 7 }}'
    parts = [name, Marked(name, "bad"), Table([[name], [name], [Marked(name, "good")]]), Picture(b"", name)]
    tags, texts = [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            texts.append(dict(attributes).get("alt"))

        def handle_data(self, text):
            texts.append(text)

    Reader().feed(html_page(name, [Section(name, parts)]).decode())
    assert "script" not in tags and texts.count(name) == 9


@pytest.mark.parametrize("name", ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", ' ="a",\n=b'])
def test_a_formula_stays_text_and_a_number_stays_a_number(name):
    text = csv_file([[name, -0.5, "Zürich"]]).decode("utf-8-sig")
    assert list(csv.reader(io.StringIO(text), quoting=csv.QUOTE_NONNUMERIC)) == [[f"'{name}", -0.5, "Zürich"]]
