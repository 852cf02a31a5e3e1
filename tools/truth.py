"""The simulators' ground truth for the current frame. It serves measurement, and never reaches an agent."""

import copy
import re
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from stica_ocvrl import CIRCLE, COLOUR_NAMES, SHAPE_NAMES, ObjectGoal, ObjectReaching

BACKGROUND, TARGET, AGENT, OTHERS = -1, 0, 1, 2  # pixel labels; the other objects count up from OTHERS
FAINT_ALPHA = 0.2  # a more transparent geom, such as a gremlin's guide, is not an object


def get_object_labels(env: Any) -> list[int]:
    """The label of each object of an OCVRL task."""
    return [TARGET if i == env.target else OTHERS + i for i in range(len(env.colours))]


def get_object_kinds(env: Any) -> dict[int, list[str]]:
    """Each label's kinds: colour and shape on OCVRL, and the type of body on Safety Gym."""
    if isinstance(env, ObjectGoal | ObjectReaching):
        shapes = [SHAPE_NAMES[i] for i in env.shapes] if isinstance(env, ObjectGoal) else ["cube"] * len(env.colours)
        objects = zip(get_object_labels(env), env.colours, shapes, strict=True)
        return {AGENT: ["agent"]} | {label: [COLOUR_NAMES[colour], shape] for label, colour, shape in objects}
    model = env.sim.task.model
    names = (re.sub(r"\d.*", "s", model.body(i).name).replace("buttons", "other_buttons") for i in range(model.nbody))
    return {TARGET: ["target"]} | {label: [name] for label, name in enumerate(names, OTHERS)}


def label_geoms(env: Any) -> np.ndarray:
    """The label of each MuJoCo geom. What never moves in the frame is background, as Safety Gym's robot is."""
    if isinstance(env, ObjectReaching):
        tip = env.model.body("tip1").id  # the three bodies before it are the driven finger's links
        labels = np.where(np.isin(env.model.geom_bodyid, [tip - 1, tip - 2, tip - 3]), AGENT, BACKGROUND)
        labels[[env.model.geom(f"cube{i}").id for i in range(4)]] = get_object_labels(env)
        return labels
    task, model = env.sim.task, env.sim.task.model
    static = np.isin(model.body_rootid[model.geom_bodyid], [model.geom("floor").bodyid[0], model.body("agent").id])
    labels = np.where(static, BACKGROUND, OTHERS + model.geom_bodyid)
    labels[model.geom(f"button{task.buttons.goal_button}" if hasattr(task, "buttons") else "goal").id] = TARGET
    return labels


def render_without(env: Any, hidden: np.ndarray) -> np.ndarray:
    """Render a MuJoCo task without the geoms in the boolean mask `hidden`. The simulation is unchanged."""
    import mujoco  # not before the script has chosen its OpenGL backend

    if isinstance(env, ObjectReaching):
        env.renderer.update_scene(env.data, "view")
    else:
        env.update_scene(env.renderer.scene)
    for geom in env.renderer.scene.geoms[: env.renderer.scene.ngeom]:
        if geom.objtype == mujoco.mjtObj.mjOBJ_GEOM and hidden[geom.objid]:
            geom.pos[2] = -1e3
    return env.renderer.render()


def render_labels(env: Any) -> np.ndarray:
    """(64, 64): each pixel's label."""
    if isinstance(env, ObjectGoal):
        sprites = [*zip(get_object_labels(env), env.shapes, env.objects, strict=True), (AGENT, CIRCLE, env.agent)]
        canvas = Image.new("I", (640, 640), BACKGROUND)
        for label, shape, position in sprites:
            ImageDraw.Draw(canvas).polygon((640 * (env.SIZE * env.OUTLINES[shape] + position)).ravel().tolist(), label)
        return np.asarray(canvas.resize((64, 64), Image.Resampling.NEAREST))[::-1]
    env.renderer.enable_segmentation_rendering()
    geoms = render_without(env, env.renderer.model.geom_rgba[:, 3] < FAINT_ALPHA)[..., 0]
    env.renderer.disable_segmentation_rendering()
    labels = np.array([*label_geoms(env), BACKGROUND], np.int32)  # the last entry serves geom -1, the sky
    return np.asarray(Image.fromarray(labels[geoms]).resize((64, 64), Image.Resampling.NEAREST))


def render_background(env: Any) -> np.ndarray:
    """(64, 64, 3): the frame without any object."""
    if isinstance(env, ObjectGoal):
        empty = copy.copy(env)
        empty.objects, empty.agent = env.objects + 2, env.agent + 2  # outside the arena
        return empty.observe()
    image = Image.fromarray(render_without(env, label_geoms(env) != BACKGROUND))
    return np.asarray(image.resize((64, 64), Image.Resampling.BILINEAR))
