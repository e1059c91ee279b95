import operator_table


def test_the_page_of_operators_is_current():
    assert operator_table.PAGE.read_text() == operator_table.render(), "Run `python tests/operator_table.py`."
