"""The tables. Times are seconds since the epoch, on the database's clock."""

from nightdesk.shared.db.schema.base import *
from nightdesk.shared.db.schema.memory import *
from nightdesk.shared.db.schema.network import *
from nightdesk.shared.db.schema.outside import *
from nightdesk.shared.db.schema.peers import *
from nightdesk.shared.db.schema.running import *
from nightdesk.shared.db.schema.thinking import *
from nightdesk.shared.db.schema.trust import *
from nightdesk.shared.db.schema.upkeep import *
from nightdesk.shared.db.schema.work import *
