"""How letters follow each other in words. Made by scripts/write_letter_counts.py."""

# A row for each first letter, a digit for each second. 3 is as often as by chance, and
# each step up or down is a factor of two.
PAIRS = b"""
03430020301534030545221020 51325000420520420342400020 50205004304400600325300010
42336211500322320343311010 31453320200334131554121300 40114400600300510433400020
42325223400333330443312000 51226100500221510324200010 22433230000436420344020102
50206000201010510130600010 32326221500313220252203010 41236100500411420133300040
53116000400130450031300000 41444250301112320145220000 12331120202346330533423000
50125001300500440534300020 00010001000102000220601000 41336220401232420344211020
31425213401221340245402020 41325204500220320443301020 33324220300445140545000000
50106000500000300000000000 50224104500204410441002000 31425201500230250135111210
33434322400333340354223000 40016100400110400002000010
"""

# Two letters, and those that often follow them.
TRIPLES = b"""
ab:beilos ac:cehiklt ad:adeijlsv af:ef ag:ers ai:lnrst ak:e al:ceilopstu am:beimps
an:acdeginstuy ap:aehipst ar:abcdegiklmnrsty as:cehiksty at:acehiostu au:glst av:aeio aw:an ay:s
ba:crs bb:r bc:l bd:i be:cdhlrt bi:glnt bl:aeioy bo:ortux bp:a br:aeo bs:et bu:fgit by:t
ca:clnprstu cc:eou ce:deilmnprs ch:aeioru ci:adefnpt ck:egils cl:aeiou cm:d co:delmnopruv cq:u
cr:eioy ct:aeilosu cu:lmrst da:blnprty db:m dd:eir de:abcdeflmnprstvx dg:e di:acfgnorstv dl:ei
do:cmnuw dr:aeio dt:h du:clmp dv:a ea:bcdklnprstv eb:au ec:aehiklortuv ed:eisu ee:dknps
ef:aefilostu eg:aeior eh:a ei:gnv el:adeilopsy em:abeiops en:acdegiostuv eo:u ep:aeilort eq:u
er:acefgilmnoprstvwy es:ceiopstu et:acefhilmnoprstuwy eu:e ev:aei ew:ei ex:aceipt ey:s fa:cilsu
fe:cer ff:efi fi:ceglnx fl:aeio fo:lru fr:aeo fs:e fu:lns ga:t ge:dnrst gg:e gh:lt gi:nst gl:eo
gm:e gn:aeio go:rt gr:aeo gu:aeir ha:blnprstv he:acdilmnrsx hi:cdgnst hl:i ho:dlnorsuw hr:eo
ht:m hu:n ia:blnt ib:eilu ic:aehikost id:aeilt ie:dlnrsvw if:fiy ig:hinu ik:e il:adeilsty
im:aeipu in:acdefghiklpstuv io:nru ip:alst ir:eos is:acdefhimpst it:aehilstuy iv:aei ix:e iz:aei
je:c jo:i ju:s ke:denrty kg:r ki:np kl:e kn:o ku:p la:bcgimnprstuy lb:a lc:ou ld:eis
le:acdfglmnrstvx li:abcdefgkmnstvz ll:abeiosy ln:a lo:abcgnoprsw lp:ah lr:e ls:e lt:ei lu:adems
lv:e ma:cgiklnprstx mb:eio me:admnorst mi:clmnstxz mm:aeo mo:dnrsuv mp:ailorstu ms:g mt:i mu:lt
na:bglmnrt nc:aehilorty nd:aeilors ne:acdegilnrstwx nf:ior ng:els nh:ae ni:cfmnstz nk:es nl:ioy
nm:e nn:eo no:dnrtuw np:a nq:u nr:e ns:efiloptu nt:aehilors nu:am nv:aeio oa:dt ob:ajs
oc:acekotu od:aeisu oe:r of:f og:agnr oi:dn ok:ei ol:adeilosuv om:abeimp on:acdefgilnostv
oo:klprst op:eiprstuy or:acdeikmorsty os:eist ot:aehios ou:glnprst ov:ei ow:aeins ox:i
pa:cdginrst pe:acdenrst ph:a pi:celnt pl:aeiy po:ilnprs pp:eilor pr:eio pt:eiosy pu:lrt py:t
qu:aeio ra:bcdgilmnprstvwy rc:ehi rd:eis re:acdefglmnpqrstvw rf:o rg:es ri:abcdeglmnopstvz rk:e
rl:iy rm:aeis rn:aeis ro:bcdglmnoprstuvwx rp:aor rr:aeioy rs:aehit rt:aehils ru:cn rv:ei rw:a
ry:p sa:bfglmntv sc:aehor sd:i se:acdelmnpqrst sh:aeio si:bcdglmnostvz sk:is sl:aioy sm:a sn:a
so:clmnru sp:aeilo sq:u ss:aeilou st:acdeilorsu su:bcfilmpr sw:i sy:mns ta:bcgiklmnrt tb:a tc:ho
te:acdeglmnrsx tf:i th:aeior ti:aceflmnopstv tl:eiy tm:aeo tn:a to:cgkmnopr tp:a tr:aeiouy ts:et
tt:aeiory tu:aprt tv:a tw:i ty:p ua:lrt ub:clpst uc:cet ud:ei ue:dnrsu uf:f ug:gh ui:dlrt
ul:adelt um:bemp un:abcdeiklnprst uo:tu up:delpt ur:aceilnrst us:aehilt ut:acehiostu va:lnrt
ve:dlnrs vi:acdenors vo:il wa:iry we:ader wh:ei wi:dnst wo:r wr:ai ws:e xa:m xc:el xe:cdrs
xi:mnst xm:l xp:aelor xt:er yi:n yn:c yp:eit ys:t yt:eh za:t ze:dr zi:np zo:n
"""
