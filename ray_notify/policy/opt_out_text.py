"""Recognizes a reply that asks in ordinary words for messages to stop.

A match stops only bulk SMS, while a miss texts someone who has revoked consent, so the patterns favor recall.
"""

import re
import unicodedata

# A reaction, as iOS and Android send it over SMS, quotes our own message with its "Reply STOP to opt out".
_REACTION = re.compile(
    r"\W*+(?:liked|loved|disliked|emphasi[sz]ed|questioned|laughed at|(?:reacted\W++)?to|removed an? [\w ]{1,20} from)"
    r'\W{0,3}["“].*["”]\W{0,3}',
    re.IGNORECASE | re.DOTALL,
)

# The patterns match the output of `_normalize_text`, in which "." separates clauses.
_FILLER = (
    r"(?:please|pls|plz|pleas|kindly|just|now|already|it|this|that|these|them|all|everything|i said|i say|no|ok|okay"
    r"|hey|hi|hello|thanks|thank you|thx|omg|ugh|can you|could you|will you|would you|you can|you need to|make it"
    r"|make (?:this|them|these)|i want (?:it |this |these |them |you )?to|id like to|i would like to|need to"
    r"|ha(?:s|ve) to|right|immediately|asap|for good|forever|me|f+u?c?king?|the (?:fuck|hell)"
    r"|yes|seriously|dude|bro|for now|at once|for the love of god|can (?:u|you guys)|how (?:do|can) i"
    r"|por favor|ya|bitte|svp|stp|merci|gracias|danke|per favore)"
)
# Commands that also have other meanings, and so count only in a clause that has nothing else but _FILLER.
_COMMAND = (
    r"(?:s+t+o+p+|stopall|stpo|sotp|quit|end|cancel|remove|delete|enough|no more|go away|spam|cease|desist"
    r"|discontinue|revoke|unenroll|stop2\w+"
    r"|alto|baja|basta|parar|pare|detener|no mas|sair|arret|arretez?|ende|aufhoren)"
)
_MESSAGE_NOUNS = (
    r"(?:texts?|txts?|texting|txting|messages?|messaging|msgs?|sms|smss|notifications?|alerts?|spam|ads|adverts"
    r"|promos?|promotions?|offers|marketing|communications?)"
)
_CONTACT_GERUNDS = (
    r"(?:texting|txting|messaging|msging|sms?sing|contacting|spamming|bothering|bugging|harass?ing|pestering"
    r"|annoying me|sending|writing|calling|reaching out|hitting me up|blowing up)"
)
_CONTACT_VERBS = r"(?:text|txt|message|msg|sms|contact|spam|write to)"
_SENDER = r"(?:me|us|(?:my|this) (?:phone )?(?:number|name))"
_DO_NOT = r"(?:dont|do not|never|not to|no longer)"
_DO_NOT_WANT = rf"{_DO_NOT} (?:want|wish|wanna|need)"
_MODIFIERS = (
    r"(?:(?:all|any|the|these|those|this|your|ur|my|such|of|with|more|further|future|other|getting|receiving"
    r"|marketing|promotional|annoying|damn|stupid|f\w*ing) ){0,4}"
)
_PHRASES = (
    # An imperative "stop", unless it is about a place or a thing.
    rf"(?:^|(?<=\. ))(?:{_FILLER} ){{0,4}}s+t+o+p+"
    r"(?! (?:by|at|in|on|off|over|for|near|sign|is|was|the|my|payment|\d+ \w+)\b)",
    r"s (?:\. )?t (?:\. )?o (?:\. )?p",
    r"(?:(?:like|want|need) (?:these|them|this)|how (?:do|can) i get (?:these|them|this)) to stop",
    r"(?:asked|told|want|need) (?:you|u) to stop(?= \.|$)|why (?:dont|wont) (?:you|u|it) stop|i want out",
    rf"(?:(?:can|could|would) (?:you|u) (?:please |mind )?not|refrain from) (?:{_CONTACT_GERUNDS}|{_CONTACT_VERBS})",
    rf"(?:done with|sick of|tired of) {_MODIFIERS}{_MESSAGE_NOUNS}",
    rf"(?:s+t+o+p+|quit|cease)(?: (?:\w+ ){{0,2}})?{_CONTACT_GERUNDS}",
    rf"(?:s+t+o+p+|quit|end(?! of)|cease|cancel|discontinue|disable|turn off|block|enough) "
    rf"{_MODIFIERS}{_MESSAGE_NOUNS}",
    rf"{_MESSAGE_NOUNS} (?:\w+ ){{0,2}}(?:to|must|should) (?:stop|end)(?! by| at| in)",
    rf"no (?:more|further) (?:\w+ ){{0,2}}(?:{_MESSAGE_NOUNS}|contact|of these)",
    rf"no {_MESSAGE_NOUNS} (?:please|pls|any ?more)|^no (?:texts|messages|sms)$",
    rf"(?:rather|prefer) not (?:to )?(?:(?:get|receive) {_MODIFIERS}(?:{_MESSAGE_NOUNS}|these)"
    r"|be (?:contacted|texted))",
    rf"{_DO_NOT} (?:bother|disturb) (?:me|us)|(?:do not|dont) (?:call|text|contact) list",
    rf"{_DO_NOT} (?:ever |call or )?{_CONTACT_VERBS}(?: or \w+)?(?= \.|$| (?:me|us|this|my|again|any ?more|here)\b)",
    rf"{_DO_NOT} (?:ever )?send (?:me |us )?{_MODIFIERS}"
    rf"(?:{_MESSAGE_NOUNS}|these|any ?more|anything|this(?= \.|$| crap| shit| stuff| again))",
    rf"{_DO_NOT_WANT} (?:to (?:get|receive|recieve) )?{_MODIFIERS}(?:{_MESSAGE_NOUNS}|these|(?:them )?any ?more)",
    rf"{_DO_NOT_WANT} (?:you )?(?:to )?"
    rf"(?:hear from|be (?:contacted|texted|messaged)|{_CONTACT_GERUNDS}|{_CONTACT_VERBS})",
    r"un ?sub|un ?su\w{1,3}ribe?d?|opt(?:ing|ed)? ?(?:me |us )?out",
    rf"(?:take|get) {_SENDER} (?:off|out)(?= \.|$| please| (?:\w+ ){{0,4}}(?:lists?|{_MESSAGE_NOUNS}|this)\b)",
    rf"(?:remove|delete|exclude) {_SENDER} (?:from|off)|drop {_SENDER} from",
    rf"(?:remove from|removed|taken off|drop {_SENDER} off) (?:\w+ ){{0,4}}(?:lists?|{_MESSAGE_NOUNS})",
    r"(?:remove|delete|erase|lose|forget) (?:my|this) (?:phone )?(?:number|phone|contact|info)",
    r"(?:cancel|end|stop) (?:my |this |the )?subscription",
    r"(?:revoke|withdraw|do not|dont|never|did not|didnt) (?:\w+ ){0,2}consent",
    r"(?:didnt|did not|never) (?:sign(?:ed)? up|subscribed?|opt(?:ed)? in|agreed? to (?:these|this))",
    r"leave (?:me|us) alone|(?:not|no longer) interested|(?:f|fuck|piss|bugger) off",
    r"wrong number(?! of\b)|(?<!to the )wrong person|not my number",
    # Spanish and Portuguese
    r"(?:dar(?:me)?|de[nm]+e|dame) de baja|no (?:me )?(?:envien?|envies|manden?|mandes|escriban?|escribas) mas",
    r"(?:dejen?|deja|parem?|paren|para) de (?:me )?(?:enviar|mandar|escribir|molestar)\w*",
    r"no (?:quiero (?:recibir )?(?:mas )?|mas )(?:mensajes|textos|sms)|numero (?:equivocado|errado)",
    r"nao quero (?:mais )?receber|descadastr\w+",
    # French
    r"(?:arretez?|cessez?) (?:de (?:m|me )?(?:envoyer|ecrire|contacter|texter)|\w+ (?:sms|messages|textos))",
    r"ne (?:m|me )(?:envoyez|ecrivez|contactez) plus|ne (?:veux|souhaite) plus (?:recevoir|de (?:sms|messages))",
    r"des(?:abonn|inscri)\w+",
    # German, Italian and Dutch
    r"hor(?:t|en sie)? auf (?:\. )?mir|abmelden|abbestellen|austragen|keine (?:weiteren )?(?:sms|nachrichten|werbung)",
    r"disiscriv\w+|cancellami|basta (?:sms|messaggi)|afmelden|uitschrijven",
)
_OPT_OUT_CLAUSE = re.compile(rf"(?:{_FILLER} )*{_COMMAND}(?: (?:{_FILLER}|{_COMMAND}))*")
_OPT_OUT_PHRASE = re.compile(rf"\b(?:{'|'.join(_PHRASES)})\b")
_NEGATED_COMMAND = re.compile(
    r"(?<!why )\b(?:dont|do not|never|not|didnt|wont) (?:ever |(?:want|mean|meant|trying) (?:you )?to )?"
    r"(?:stop|quit|end|cancel|unsubscribe|opt (?:me )?out|remove|delete|take)\b|\bdid (?:you|u) stop\b"
)


def is_opt_out_request(text: str) -> bool:
    if _REACTION.fullmatch(text):
        return False
    normalized = _NEGATED_COMMAND.sub("continue", _normalize_text(text))
    return bool(_OPT_OUT_PHRASE.search(normalized)) or any(
        _OPT_OUT_CLAUSE.fullmatch(clause.strip()) for clause in normalized.split(".")
    )


def _normalize_text(text: str) -> str:
    """Lower case, without accents and apostrophes, and with one space between words and clause separators."""
    letters = re.sub("['`\u2018\u2019\u0300-\u036f]", "", unicodedata.normalize("NFKD", text).casefold())
    letters = re.sub(r"#(?!\w)", " number ", letters).replace("\N{OCTAGONAL SIGN}", " stop ")
    return " ".join(re.findall(r"\w+|\.", re.sub(r"[.,;:!?\n\u2013\u2014]+| - ", " . ", letters)))
