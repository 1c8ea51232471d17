"""The staged pipeline, as it ships."""

from support.shipped import shipped


def test_it_imitates_then_prefers_then_reinforces_at_the_users_sizes():
    stages = shipped("staged", {"train.updates": 70}).staged()
    assert [(name, [term.name for term in stage.objective.terms]) for name, stage in stages.items()] == [
        ("imitate", ["imitation"]),
        ("prefer", ["preference"]),
        ("train", ["clipped"]),
    ]
    assert [stage.train.updates for stage in stages.values()] == [70, 70, 70]
