from collections import Counter

from support.models import make_engine

from saltus.adapt.recipe import read_recipe
from saltus.adapt.users.prompts import make_prompter, prompter_class
from saltus.adapt.users.recipe import Prompt, UsersRecipe
from saltus.adapt.users.records import Item, User
from saltus.adapt.users.tasks import TASKS
from saltus.methods.oppu.prompts import NO_INPUT_PROMPT


def test_as_it_ships_examples_cover_every_combination_of_profile_and_retrieval():
    settings = read_recipe(UsersRecipe, "oppu", {}).prompt
    history = tuple(Item(input="dogs bark", output="A") for _ in range(81))
    user = User(id="u", history=history, profile="Kind.")
    _, *examples = make_prompter(user, TASKS["text"], settings, make_engine().template).examples(0)
    profile, retrieved = "About the user: Kind.\n\n", "Earlier input: dogs bark\nThe user's output: A\n\n"
    counts = Counter(prompt.removesuffix("dogs bark") for prompt, _ in examples)
    assert counts.keys() == {"", profile, retrieved, profile + retrieved} and min(counts.values()) >= 10


def test_a_profile_is_written_from_200_words_of_each_field():
    request = prompter_class(Prompt()).profile_request(
        [Item(input="tea " * 300, output="A"), Item(output="B")]
    )
    assert f"Input: {'tea ' * 199}tea\nOutput: A\n\nOutput: B\n\n" in request


def test_training_retrieves_only_what_is_older():
    rows = [("cats purr", "A", "1"), ("dogs bark", "B", "2"), ("dogs bark loudly", "C", "2")]
    rows += [("dogs bark loudly now", "D", "3"), ("", "E", "4")]
    history = tuple(Item(input=given, output=output, date=date) for given, output, date in rows)
    user, settings = User(id="u", history=history, profile="Kind."), Prompt(mixed=False, instruction="Do.")
    prompter = make_prompter(user, TASKS["text"], settings, make_engine().template)
    prompts = [prompt for prompt, _ in prompter.examples(0)]
    assert ["output" in prompt for prompt in prompts] == [False, False, False, True, False]
    assert prompts[4] == NO_INPUT_PROMPT and prompts[3] == (
        "About the user: Kind.\n\nEarlier input: dogs bark loudly\nThe user's output: C\n\n"
        "Do.\ndogs bark loudly now"
    )
    assert "output: D" in prompter.prompt("now", 1, False) and prompter.prompt("now", 0, False) == "Do.\nnow"
    assert prompter.prompt("", 1, False) == NO_INPUT_PROMPT


def test_how_much_a_prompt_holds():
    history = tuple(Item(input="dogs bark", output=output) for output in ("A", "B", "C", "woof" * 9))
    settings = Prompt(mixed=False, retrieved=2, field_tokens=4)
    prompter = make_prompter(User(id="u", history=history), TASKS["text"], settings, make_engine().template)
    *_, (prompt, answer) = prompter.examples(0)
    assert (
        prompt.count("Earlier input: dogs\n") == 2 and answer == "woof" * 9 and prompt.endswith("dogs bark")
    )
