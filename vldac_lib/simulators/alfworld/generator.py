"""Generates ALFWorld games without a download: the six task types, in the 120 floor plans of the alfworld package.

The package is an optional extra, so each function imports what it needs.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

# AI2-THOR's kitchens, living rooms, bedrooms and bathrooms.
ROOM_IDS = (*range(1, 31), *range(201, 231), *range(301, 331), *range(401, 431))
HELD_OUT_ROOM_INTERVAL = 5
HELD_OUT_ROOM_IDS = [room_id for room_id in ROOM_IDS if room_id % HELD_OUT_ROOM_INTERVAL == 0]
TRAINING_ROOM_IDS = [room_id for room_id in ROOM_IDS if room_id not in HELD_OUT_ROOM_IDS]

MAX_RECEPTACLES_PER_TYPE = 2
MAX_DISTRACTOR_COUNT = 8
TARGET_OBJECT_COUNT = 2
LAMP_TYPE = "DeskLamp"
LAMP_RECEPTACLE_TYPES = ("Desk", "SideTable", "Dresser")

# The PDDL domain refers to these, so every problem must declare them.
DOMAIN_DECLARATIONS = (
    "SinkBasinType - rtype",
    "MicrowaveType - rtype",
    "FridgeType - rtype",
    "KnifeType - otype",
    "ButterKnifeType - otype",
)

PLACE_ONE_GOAL = (
    "(exists (?r - receptacle ?o - object) (and "
    "(objectType ?o {object_type}Type) (receptacleType ?r {receptacle_type}Type) (inReceptacle ?o ?r) {object_state}))"
)
PLACE_TWO_GOAL = (
    "(exists (?r - receptacle ?o - object ?p - object) (and "
    "(objectType ?o {object_type}Type) (receptacleType ?r {receptacle_type}Type) (inReceptacle ?o ?r) "
    "(not (= ?o ?p)) (objectType ?p {object_type}Type) (inReceptacle ?p ?r)))"
)
LOOK_IN_LIGHT_GOAL = (
    "(exists (?t - object ?r - receptacle ?l - location ?o - object ?a - agent) (and (objectType ?t DeskLampType) "
    "(isToggled ?t) (inReceptacle ?t ?r) (receptacleAtLocation ?r ?l) (atLocation ?a ?l) "
    "(objectType ?o {object_type}Type) (holds ?a ?o)))"
)


class ChoiceSampler(Protocol):
    """Returns a uniformly sampled element of `options`, as `BaseEnv._sample_choice` does."""

    def __call__(self, options: Sequence[T], /) -> T: ...


@dataclass(frozen=True)
class TaskSpec:
    """The goal of a task type, and what a room must contain for it."""

    goal_template: str
    affordance: str | None = None  # of the target object; a key of alfworld's VAL_ACTION_OBJECTS
    appliance_type: str | None = None  # the receptacle that cleans, heats or cools the target object
    object_state: str = ""  # the PDDL fact that the appliance makes true
    needs_lamp: bool = False


TASK_TYPES = {
    "pick_and_place_simple": TaskSpec(PLACE_ONE_GOAL),
    "pick_two_obj_and_place": TaskSpec(PLACE_TWO_GOAL),
    "look_at_obj_in_light": TaskSpec(LOOK_IN_LIGHT_GOAL, needs_lamp=True),
    "pick_clean_then_place_in_recep": TaskSpec(PLACE_ONE_GOAL, "Cleanable", "SinkBasin", "(isClean ?o)"),
    "pick_heat_then_place_in_recep": TaskSpec(PLACE_ONE_GOAL, "Heatable", "Microwave", "(isHot ?o)"),
    "pick_cool_then_place_in_recep": TaskSpec(PLACE_ONE_GOAL, "Coolable", "Fridge", "(isCool ?o)"),
}


@dataclass(frozen=True)
class Room:
    receptacle_types: list[str]  # one entry per receptacle, so a type can repeat
    valid_receptacle_types: dict[str, list[str]]  # object type -> the receptacle types here that can contain it

    @property
    def lamp_receptacle_types(self) -> list[str]:
        return [name for name in self.receptacle_types if name in LAMP_RECEPTACLE_TYPES]


@dataclass(frozen=True)
class Placement:
    """The initial location of one object."""

    object_type: str
    receptacle_index: int  # into Room.receptacle_types


def generate_game(sample_choice: ChoiceSampler, held_out: bool) -> tuple[str, dict[str, Any]]:
    """Return a task type, and a game of that type in TextWorld's format that is solvable and not yet solved.

    Args:
        sample_choice: The only source of randomness.
        held_out: Whether to use a held-out room instead of a training room.
    """
    from alfworld import info
    from alfworld.gen import goal_library

    task_type = sample_choice(list(TASK_TYPES))
    task_spec = TASK_TYPES[task_type]
    room = _sample_room(sample_choice, task_spec, held_out)
    object_type = sample_choice(_list_target_object_types(room, task_spec))
    receptacle_type = sample_choice(room.valid_receptacle_types[object_type])
    placements = _sample_placements(sample_choice, room, task_spec, object_type, receptacle_type)

    goal = task_spec.goal_template.format(
        object_type=object_type, receptacle_type=receptacle_type, object_state=task_spec.object_state
    )
    task_template = sample_choice(goal_library.gdict[task_type]["templates"])
    task = task_template.format(obj=object_type.lower(), recep=receptacle_type.lower(), toggle=LAMP_TYPE.lower())
    game = {
        "pddl_domain": Path(info.ALFRED_PDDL_PATH).read_text(),
        "grammar": Path(info.ALFRED_TWL2_PATH).read_text().replace("UNKNOWN GOAL", task),
        "pddl_problem": _build_pddl_problem(room, placements, goal),
    }
    return task_type, game


@cache
def load_room(room_id: int) -> Room:
    """Read the receptacles and object types of a floor plan from the alfworld package."""
    from alfworld.gen import constants

    layouts_directory = Path(constants.__file__).with_name("layouts")
    receptacle_ids = json.loads((layouts_directory / f"FloorPlan{room_id}-openable.json").read_text())
    object_types = json.loads((layouts_directory / f"FloorPlan{room_id}-objects.json").read_text())

    type_counts = Counter(_parse_receptacle_type(receptacle_id) for receptacle_id in receptacle_ids)
    receptacle_types = []
    for receptacle_type, count in sorted(type_counts.items()):
        if receptacle_type in constants.STATIC_RECEPTACLES and receptacle_type in constants.VAL_RECEPTACLE_OBJECTS:
            receptacle_types += [receptacle_type] * min(count, MAX_RECEPTACLES_PER_TYPE)

    valid_receptacle_types = {}
    for object_type in sorted(object_types):
        valid_types = {name for name in receptacle_types if object_type in constants.VAL_RECEPTACLE_OBJECTS[name]}
        if valid_types:
            valid_receptacle_types[object_type] = sorted(valid_types)
    return Room(receptacle_types, valid_receptacle_types)


def _parse_receptacle_type(receptacle_id: str) -> str:
    """Return the type in an AI2-THOR id, which has the form `Desk|x|y|z` or `Sink|x|y|z|SinkBasin`."""
    fields = receptacle_id.split("|")
    return fields[-1] if receptacle_id.endswith("Basin") else fields[0]


def _sample_room(sample_choice: ChoiceSampler, task_spec: TaskSpec, held_out: bool) -> Room:
    """Sample rooms until one has everything that `task_spec` needs."""
    room_ids = HELD_OUT_ROOM_IDS if held_out else TRAINING_ROOM_IDS
    while True:
        room = load_room(sample_choice(room_ids))
        if task_spec.needs_lamp and not room.lamp_receptacle_types:
            continue
        if task_spec.appliance_type and task_spec.appliance_type not in room.receptacle_types:
            continue
        if _list_target_object_types(room, task_spec):
            return room


def _list_target_object_types(room: Room, task_spec: TaskSpec) -> list[str]:
    """Return the object types that have the task's affordance and can move between two receptacle types."""
    from alfworld.gen import constants

    object_types = []
    for object_type, valid_types in room.valid_receptacle_types.items():
        if task_spec.affordance and object_type not in constants.VAL_ACTION_OBJECTS[task_spec.affordance]:
            continue
        if len(valid_types) > 1:
            object_types.append(object_type)
    return object_types


def _sample_placements(
    sample_choice: ChoiceSampler, room: Room, task_spec: TaskSpec, target_object_type: str, goal_receptacle_type: str
) -> list[Placement]:
    """Place the distractors, the target objects and any lamp. No target starts in `goal_receptacle_type`."""
    object_types = list(room.valid_receptacle_types)
    distractor_types = [sample_choice(object_types) for _ in range(MAX_DISTRACTOR_COUNT)]

    type_pairs = []  # (object type, receptacle type)
    for object_type in distractor_types:
        if object_type != target_object_type:
            type_pairs.append((object_type, sample_choice(room.valid_receptacle_types[object_type])))
    start_types = [name for name in room.valid_receptacle_types[target_object_type] if name != goal_receptacle_type]
    for _ in range(TARGET_OBJECT_COUNT):
        type_pairs.append((target_object_type, sample_choice(start_types)))
    if task_spec.needs_lamp:
        type_pairs.append((LAMP_TYPE, sample_choice(room.lamp_receptacle_types)))

    placements = []
    for object_type, receptacle_type in type_pairs:
        receptacle_indices = [index for index, name in enumerate(room.receptacle_types) if name == receptacle_type]
        placements.append(Placement(object_type, sample_choice(receptacle_indices)))
    return placements


def _build_pddl_problem(room: Room, placements: list[Placement], goal: str) -> str:
    """Return the PDDL problem. In its identifiers, `_bar_` stands for the `|` of an AI2-THOR id."""
    from alfworld.gen import constants

    declarations = ["agent1 - agent", "loc_bar_start - location"]
    facts = ["(atLocation agent1 loc_bar_start)"]

    receptacle_ids = []
    for index, receptacle_type in enumerate(room.receptacle_types):
        receptacle_id = _format_receptacle_id(receptacle_type, index)
        receptacle_ids.append(receptacle_id)
        declarations.append(f"{receptacle_id} - receptacle")
        declarations.append(f"loc_bar_{index} - location")
        declarations.append(f"{receptacle_type}Type - rtype")
        facts.append(f"(receptacleType {receptacle_id} {receptacle_type}Type)")
        facts.append(f"(receptacleAtLocation {receptacle_id} loc_bar_{index})")
        if receptacle_type in constants.OPENABLE_CLASS_SET:
            facts.append(f"(openable {receptacle_id})")

    for index, placement in enumerate(placements):
        object_type = placement.object_type
        object_id = f"{object_type}_bar_{index}"
        declarations.append(f"{object_id} - object")
        declarations.append(f"{object_type}Type - otype")
        facts.append(f"(objectType {object_id} {object_type}Type)")
        facts.append(f"(inReceptacle {object_id} {receptacle_ids[placement.receptacle_index]})")
        facts.append(f"(objectAtLocation {object_id} loc_bar_{placement.receptacle_index})")
        if object_type != LAMP_TYPE:
            facts.append(f"(pickupable {object_id})")
        for receptacle_type in room.valid_receptacle_types.get(object_type, ()):
            facts.append(f"(canContain {receptacle_type}Type {object_type}Type)")
        for affordance, object_types in constants.VAL_ACTION_OBJECTS.items():
            if object_type in object_types and affordance != "Sliceable":
                facts.append(f"({affordance.lower()} {object_id})")

    declarations.extend(DOMAIN_DECLARATIONS)
    return (
        f"(define (problem household) (:domain alfred) (:objects {_join_unique(declarations)})\n"
        f"(:init {_join_unique(facts)})\n"
        f"(:goal (and {goal})))"
    )


def _format_receptacle_id(receptacle_type: str, index: int) -> str:
    # The engine appends "basin" to the name of any receptacle whose id contains that word.
    if receptacle_type.endswith("Basin"):
        return f"{receptacle_type.removesuffix('Basin')}_bar_{index}_bar_Basin"
    return f"{receptacle_type}_bar_{index}"


def _join_unique(expressions: list[str]) -> str:
    """Join the first occurrence of each expression, in order."""
    return " ".join(dict.fromkeys(expressions))
