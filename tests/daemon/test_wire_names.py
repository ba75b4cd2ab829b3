"""A daemon outlives upgrades of the service, so renaming a frame's class must not rename it on the wire."""

from nightdesk.daemon.protocol import frames

NAMES_IN_VERSION_2 = """
    ack answer asking call command connections diff edit fetch hello indexes instructions knock output prepare programs
    read refused release remove restore result rethink return ruling run search stop strays welcome write
"""


def test_frames_keep_their_names_within_a_version():
    names = {frames._tag(cls) for cls in frames.Tagged.__subclasses__()}
    assert frames.VERSION == 2
    assert not set(NAMES_IN_VERSION_2.split()) - names
