from tests.laws.table import missing, table


def test_every_public_call_is_in_the_table():
    assert missing() == []


def test_entries_name_their_own_inputs_and_uses():
    assert len({name for name, _ in table()}) == len(table())
    for name, call in table():
        inputs = {*call.fixed, *call.rows, *call.columns, *call.named, *call.named.values()}
        assert inputs.union(*call.hard) <= set(call.inputs), name
        uses = {*call.per_row, *call.in_units, *call.draws}.union(*call.exempt.values())
        assert uses <= {"*", *call.uses}, name
        assert call.weights in (None, *call.rows), name
        assert (call.weights is not None) == (call.repeats or call.rescales), name
