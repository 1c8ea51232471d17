"""A small game in ALFWorld's format, with a domain and a grammar of its own."""

DOMAIN = """
(define (domain Pantry)  ; A comment (with a parenthesis.
  (:requirements :adl :action-costs)
  (:types agent spot box - object  tool - item  item)
  (:predicates (at ?a - agent ?s - spot) (stands ?b - box ?s - spot) (in ?i - item ?b - box)
    (lidded ?b - box) (open ?b - box) (holds ?a - agent ?i - item) (busy ?a - agent)
    (lit ?i - item) (tried ?i - item) (lamp ?i - item) (checked ?x))
  (:functions (total-cost) - number)
  (:action Look :parameters (?a - agent ?s - spot) :precondition (at ?a ?s) :effect (checked ?s))
  (:action Walk :parameters (?a - agent ?start ?end - spot ?b - box)
    :precondition (and (at ?a ?start) (stands ?b ?end))
    :effect (and (not (at ?a ?start)) (at ?a ?end) (increase (total-cost) 1)))
  (:action Lift :parameters (?a - agent ?b - box)
    :precondition (and (lidded ?b) (not (open ?b)) (exists (?s - spot) (and (at ?a ?s) (stands ?b ?s))))
    :effect (open ?b))
  (:action Grab :parameters (?a - agent ?s - spot ?i - item ?b - box)
    :precondition (and (at ?a ?s) (stands ?b ?s) (in ?i ?b) (not (busy ?a)) (not (lamp ?i))
      (or (not (lidded ?b)) (open ?b)))
    :effect (and (not (in ?i ?b)) (holds ?a ?i) (busy ?a)))
  (:action Drop :parameters (?a - agent ?s - spot ?i - item ?b - box)
    :precondition (and (at ?a ?s) (stands ?b ?s) (holds ?a ?i) (or (not (lidded ?b)) (open ?b)))
    :effect (and (in ?i ?b) (not (holds ?a ?i)) (not (busy ?a))))
  (:action Flick :parameters (?a - agent ?s - spot ?i - item ?b - box)
    :precondition (and (at ?a ?s) (stands ?b ?s) (in ?i ?b) (lamp ?i))
    :effect (and (tried ?i) (when (lit ?i) (not (lit ?i))) (when (not (lit ?i)) (lit ?i))))
  (:action Study :parameters (?a - agent ?i - item)
    :precondition (or (holds ?a ?i) (exists (?s - spot, ?b - box) (and (at ?a ?s) (stands ?b ?s) (in ?i ?b))))
    :effect (checked ?i)))
"""
GRAMMAR = r'''
# A comment.
grammar :: """
  {
    "intro": [{"rhs": "-= Pantry =-\n\nYou see [{#a(b)# | stands(b:box, s:spot)}].\n\n#task#"}],
    "task": [{"rhs": "Your task is to: put two jars in crate."}],
    "a(b)": [{"rhs": "{b.indefinite} {b.name or b.id}"}],
    "contents": [
      {"condition": "lidded(b:box) & open(b:box)", "rhs": "Inside: #items#."},
      {"condition": "lidded(b:box)", "rhs": "  It is shut."},
      {"rhs": "On top: #items#."}
    ],
    "items": [{"rhs": "[{i.indefinite + ' ' + i.name | in(i:item, b:box)}]"}],
    "list_empty": [{"rhs": "nothing"}],
    "list_separator": [{"rhs": ", "}],
    "list_last_separator": [{"rhs": ", and "}]
  }
""";
action Look {
  template :: "look";
  feedback :: "Gone from here: [{i.name | stands(b:box, s:spot) & not_in(i:item, b:box)}].";
}
action Walk {
  template :: "walk to [{b.name | stands(b:box, end:spot)}]";
  feedback :: "At {end}. #contents#";
}
action Lift { template :: "lift lid of {b}"; feedback :: "#contents#"; }
action Grab {
  template :: "grab {i} from {b}";
  feedback :: "#grab#";
  grammar :: """
    {
      # Only an action's rules can have comments.
      "grab": [{"rhs": "You grab {i.definite} {i.name}."}]
    }
  """;
}
action Drop { template :: "drop {i} in {b}"; feedback :: "Beside it: [{j.name | in(j:item, b:box)}]."; }
action Flick { template :: "flick {i}"; feedback :: "Click."; }
action Study { template :: "study {i}"; feedback :: "Just {i.indefinite} {i.type}."; }
'''
PROBLEM = """
(define (problem small) (:domain pantry)
  (:objects me - agent
    Spot_bar_0 Spot_bar_1 Spot_bar_2 Spot_bar_3 - spot
    Crate_bar_a Shelf_bar_a Sink_bar_a_bar_SinkBasin - box
    Jar_bar_a Jar_bar_b Lamp_bar_a - item)
  (:init (= (total-cost) 0) (at me Spot_bar_0) (lidded Crate_bar_a) (lamp Lamp_bar_a)
    (stands Crate_bar_a Spot_bar_1) (stands Shelf_bar_a Spot_bar_2)
    (stands Sink_bar_a_bar_SinkBasin Spot_bar_2)
    (in Jar_bar_a Shelf_bar_a) (in Jar_bar_b Shelf_bar_a) (in Lamp_bar_a Shelf_bar_a))
  (:goal (exists (?i ?j - item) (and (not (= ?i ?j)) (in ?i Crate_bar_a) (in ?j Crate_bar_a)))))
"""
GAME = {"pddl_domain": DOMAIN, "grammar": GRAMMAR, "pddl_problem": PROBLEM}
