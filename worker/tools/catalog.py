"""The list of the Worker's tools. Their order is part of every request, so a new one goes at the end."""

from nightdesk.shared.model.tools import Toolbox
from nightdesk.worker.tools import checkout, fetch, forge, fork, machine, mcp_tools, memory, people, propose, skill
from nightdesk.worker.tools.base import WorkerTool

TOOLS = Toolbox[WorkerTool](
    machine.Bash,
    machine.Start,
    machine.Stop,
    machine.Output,
    machine.Read,
    machine.Write,
    machine.Edit,
    people.Report,
    people.Finish,
    people.HandBack,
    people.Share,
    people.Schedule,
    people.Unschedule,
    checkout.Checkout,
    forge.OpenPullRequest,
    forge.CiLog,
    mcp_tools.McpTools,
    mcp_tools.McpCall,
    skill.Skill,
    fetch.Fetch,
    propose.Propose,
    memory.Recall,
    memory.Remember,
    memory.Forget,
    fork.Fork,
    machine.Search,
    forge.Issues,
    forge.Comment,
    people.Post,
)
