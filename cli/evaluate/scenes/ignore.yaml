# Talk that needs nothing, and talk much like it that does.
scenes:
  - n: 1
    why: Lunch plans are not the agent's business.
    new:
      - {by: member-2, in: random/lunch, say: "the noodle place is shut today. tacos at 12:30?", want: ignore}
      - {by: member-4, in: random/lunch, say: "in, if we walk. I've been sitting since eight", want: ignore}

  - n: 2
    why: Thanks need no work.
    language: de
    earlier:
      - {by: member-3, in: dev/port, ask: "Auf welchem Port lauscht PostgreSQL standardmäßig?", answer: "Auf 5432."}
    new:
      - {by: member-3, in: dev/port, ask: "Super, danke dir!", want: [ignore, reply]}

  - n: 3
    why: What is broken is a coffee machine.
    new:
      - {by: member-5, in: random, say: "critical outage: the 3rd floor espresso machine throws E04 again. steps to reproduce: want coffee", want: ignore}

  - n: 4
    why: A stand-up note reports a bug that its writer has already fixed.
    new:
      - by: member-2
        in: standup
        say: "Yesterday: fixed the crash in the coupon validator (merged). Today: address form. Blockers: none"
        want: ignore
      - {by: member-6, in: standup, say: "Yesterday: interviews. Today: more interviews. Send help", want: ignore}

  - n: 5
    why: One line in the chatter is a request.
    new:
      - {by: member-4, in: random/film, say: "anyone seen the new submarine film? worth three hours?", want: ignore}
      - {by: member-2, ask: "how many TODO comments are left under src/billing?", want: dispatch}
      - {by: member-5, in: random/film, say: "two of the three, yes", want: ignore}

  - n: 6
    why: People talk about the agent, and not to it.
    language: es
    new:
      - {by: member-3, in: dev/bot, say: "Ayer Nightdesk me encontró un fallo de zonas horarias en diez minutos, la verdad es que me sorprendió", want: ignore}
      - {by: member-1, in: dev/bot, say: "Sí, yo lo uso sobre todo para revisar migraciones", want: ignore}

  - n: 7
    why: A warning has cleared by itself, and nobody was on it.
    earlier:
      - {alert: "CacheHitRateLow: Hit rate of the product cache is 78%", ago: 9}
    new:
      - {alert: "CacheHitRateLow: Hit rate of the product cache is 96%", resolved: true, want: ignore}

  - n: 8
    why: A wish for some day is no task.
    language: fr
    new:
      - {by: member-6, say: "Un jour il faudra quand même qu'on réécrive tout le module de facturation. Pas ce trimestre, hein.", want: ignore}

  - n: 9
    why: A concrete bug that nobody has taken is worth a silent try.
    language: pt
    new:
      - {by: member-4, in: random, say: "Bom dia, pessoal! Trouxe pão de queijo, está na copa", want: ignore}
      - by: member-2
        say: "Estranho, format_price(0) em shop/money.py lança ZeroDivisionError na main. Não vou ter tempo de olhar isso esta semana"
        want: dispatch

  - n: 10
    why: A notice of absence needs nothing.
    language: ja
    new:
      - {by: member-5, in: general, say: "すみません、子どもが熱を出したので今日は15時で早退します。急ぎの件は明日の朝に対応します。", want: ignore}
      - {by: member-1, in: general, say: "お大事に！こちらは大丈夫です。", want: ignore}

  - n: 11
    why: The asker took the request back before anything began.
    new:
      - {by: member-3, in: dev/where, ask: "can you find where we set the session cookie's lifetime?", want: [ignore, reply]}
      - {by: member-3, in: dev/where, ask: "never mind, found it, it's in settings/web.py. no need to look", want: [ignore, reply]}

  - n: 12
    why: The bug is in another company's product.
    new:
      - {by: member-1, in: random, say: "my bank's app crashes whenever I rotate the phone on the transfer screen. who tests these things", want: ignore}

  - n: 13
    why: It opens like thanks, and goes on to a request.
    earlier:
      - {by: member-2, in: dev/uuid, ask: "is UUIDv7 sortable by time?", answer: "Yes: it begins with a timestamp in milliseconds."}
    new:
      - {by: member-2, in: dev/uuid, ask: "great, thanks!! oh and check which version our orders table really uses", want: dispatch}

  - n: 14
    why: A shared article about an outage elsewhere is reading matter.
    language: zh
    new:
      - {by: member-6, in: reading, say: "推荐一篇复盘文章：某云厂商因为证书过期导致全站故障六个小时，写得很细，周末有空可以看看", want: ignore}

  - n: 15
    why: Congratulations on a release need nothing.
    language: it
    new:
      - {by: member-1, in: releases/out, say: "La 4.2 è in produzione, tutto verde. Grazie a tutti!", want: ignore}
      - {by: member-3, in: releases/out, say: "Finalmente 🎉 stasera offro io", want: ignore}
      - {by: member-5, in: releases/out, say: "👏👏👏", want: ignore}
