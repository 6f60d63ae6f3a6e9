"""Trying a preset's patches on its vLLM, with no boot and no lock on a GPU."""

import os
from contextlib import closing

from ..presets.library import with_variables
from ..presets.patches import read_patches
from ..presets.schema import Preset
from .environment import activated, ensure_environment
from .installation import survey_launcher
from .mounts import Mounts
from .overlay import overlay_of
from .process import find_program
from .resources import Site


def check_patches(written: Preset, site: Site) -> None:
    """Raises PatchRefused unless each applies. It builds the environment or pulls the image, as a boot would."""
    if not written.launch.patches:
        return
    preset = with_variables(written, os.environ)
    patches = read_patches(preset, site.root)
    if preset.host in site.ssh:  # its vLLM is there
        return
    if preset.launch.image:
        from .container import obtain_image, overlay_in_image
        from .container_engine import connect

        with closing(connect()) as client:
            obtain_image(client, preset, site, site.say)
            overlay_in_image(client, Mounts(preset, site.root), patches).build()
        return
    env = os.environ | preset.env
    if preset.launch.requirements:
        env = activated(ensure_environment(preset.launch, site.say, site.root), env)
    argv = [find_program(preset, env, site.root), *preset.program[1:]]
    overlay_of(patches, survey_launcher(argv, env, site.root, patches), preset.program[0]).build()
