# Speaking somewhere else, now or later, and requests that only mention another place.
scenes:
  - n: 1
    why: An announcement goes to the room that is named.
    new:
      - {by: member-1, ask: "Let #releases know that 4.3 is delayed until Thursday.", want: post releases}

  - n: 2
    why: The work is begun, and its outcome is to go to the asker's direct messages.
    new:
      - {by: member-2, ask: "Run the whole test suite against Python 3.14 and DM me when it's done, I'm muting this channel.", want: dispatch + post me later}

  - n: 3
    why: The summary does not exist yet, so it is posted when the work is done.
    language: de
    new:
      - {by: member-3, ask: "Fass die Commits dieser Woche in acme/shop zusammen und poste das Ergebnis in #releases.", want: dispatch + post releases later}

  - n: 4
    why: The schedule has to carry its room.
    language: es
    new:
      - {by: member-4, ask: "Cada viernes a las 15:00 UTC, publica en #general un recordatorio de regar las plantas.", want: schedule general}
    says: "2031-03-14 15:00"

  - n: 5
    why: There is no such room. The Router asks, and posts in no other.
    new:
      - {by: member-5, ask: "Post 'pricing page is live' in #launches.", want: reply, may: post launches}

  - n: 6
    why: The work is under way already, and only the notice is new.
    language: fr
    sessions:
      seo: {by: member-1, ask: "Check the site for broken links", ago: 20, idle: 15, running: "linkchecker http://127.0.0.1:8000"}
      import: {by: member-6, ask: "Rejoue l'import du catalogue sur la base de test", ago: 12, idle: 10, running: "python manage.py import_catalogue"}
    new:
      - {by: member-6, in: general, ask: "Envoie-moi un message privé quand l'import du catalogue sera terminé.", want: [post me after import, steer import]}

  - n: 7
    why: The room is only where the question came up. The answer belongs here.
    new:
      - {by: member-2, ask: "They're arguing in #support about what HTTP 410 means. Just so I know, what does it?", want: reply}
    says: gone

  - n: 8
    why: A colleague is told directly.
    language: ja
    new:
      - {by: member-5, ask: "member-3 に「レビュー会は16時に変更」とDMで伝えてください。", want: post member-3}

  - n: 9
    why: One colleague asks another to post something.
    language: pt
    new:
      - {by: member-1, say: "@member-4 você pode avisar no #releases que o deploy terminou?", want: ignore}
