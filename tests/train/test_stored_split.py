import tomllib

import tomli_w

from saltus.recipe.load import load_recipe
from saltus.train.folder import RunFolder


def test_a_run_stored_without_split_by_keeps_its_split_by_row(tmp_path):
    recipe = load_recipe("math", {"env.file": str(tmp_path / "tasks.jsonl")})
    (folder := RunFolder(tmp_path / "run")).begin(recipe, None)
    assert load_recipe(folder.path).env["split_by"] == "question"
    tables = tomllib.loads(folder.recipe.read_text())
    del tables["env"]["split_by"]
    folder.recipe.write_text(tomli_w.dumps(tables))
    assert load_recipe(folder.path).env["split_by"] == "row"
